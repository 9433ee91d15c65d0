// Draws the charts that charts.py describes.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);

(() => {
  const COLOURS = [
    "#2f6fde", "#f08c00", "#2b9e5f", "#dc3d43", "#8e5bd9", "#12a5b8",
    "#e064b0", "#96663a", "#98ab13", "#7b8696", "#7db4f5", "#f4a08a",
  ];
  const DASHES = ["solid", "dash", "longdashdot"];
  const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false };
  const CROWDED = 8; // more lines than this are drawn thin, and without whiskers
  const hidden = new Set();
  const views = new Map();

  const colour = (number) => COLOURS[number % COLOURS.length];
  const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

  // Plotly reads tags, links among them, in any label.
  function label(text, limit = 48) {
    const half = limit / 2;
    const short = text.length > limit ? `${text.slice(0, half)}…${text.slice(1 - half)}` : text;
    return short.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  }

  function layout(legend) {
    const axis = { gridcolor: theme("rule"), linecolor: theme("rule"), zeroline: false, automargin: true };
    return {
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: theme("muted") },
      margin: { l: 50, r: 16, t: 12, b: 38 },
      showlegend: legend,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal", maxheight: 5000 },
      uirevision: "kept", // which lines were hidden in a chart's own legend
      hoverlabel: { bgcolor: theme("card"), bordercolor: theme("rule"), font: { color: theme("text") }, namelength: -1 },
      // On a touch screen a drag must scroll the page.
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
      xaxis: { ...axis },
      yaxis: { ...axis },
    };
  }

  function bandTrace({ curve, colour: number, dotted }, group) {
    const lows = curve.band.map(([low]) => low);
    const highs = curve.band.map(([, high]) => high);
    return {
      x: [...curve.x, ...[...curve.x].reverse()],
      y: [...lows, ...highs.reverse()],
      mode: "lines",
      fill: "toself",
      fillcolor: colour(number) + (dotted ? "14" : "2b"),
      line: { width: 0 },
      hoverinfo: "skip",
      showlegend: false,
      legendgroup: group,
    };
  }

  function lineTrace({ name, curve, colour: number, dotted }, group, chart, crowded) {
    const share = chart.scale === "share";
    const text = (value) => (share ? `${+(100 * value).toPrecision(3)}%` : `${+value.toPrecision(4)}`);
    const ranges = curve.intervals ?? curve.band ?? [];
    const dash = dotted ? "dot" : DASHES[Math.floor(number / COLOURS.length) % DASHES.length];
    const trace = {
      x: curve.x,
      y: curve.y,
      name: label(name, 40),
      legendgroup: group,
      mode: curve.x.length <= (crowded ? 1 : 16) ? "lines+markers" : "lines",
      line: { color: colour(number), width: crowded ? 1.3 : 1.9, dash },
      marker: { size: 6, symbol: dotted ? "circle-open" : "circle" },
      text: curve.y.map((y, n) => text(y) + (ranges[n] ? ` (${ranges[n].map(text).join(" to ")})` : "")),
      hovertemplate: `%{fullData.name}${crowded ? `<br>${chart.against} %{x}` : ""}: <b>%{text}</b><extra></extra>`,
    };
    if (curve.intervals && !crowded) {
      trace.error_y = {
        array: curve.intervals.map((each, n) => each && each[1] - curve.y[n]),
        arrayminus: curve.intervals.map((each, n) => each && curve.y[n] - each[0]),
        color: `${colour(number)}99`,
        thickness: 1,
        width: 3,
      };
    }
    return trace;
  }

  function xAxis(chart) {
    const xs = chart.lines.flatMap((line) => [line.curve.x[0], line.curve.x.at(-1)]);
    const [first, last] = [Math.min(...xs), Math.max(...xs)];
    const axis = { title: { text: chart.against, standoff: 4 }, showgrid: false, showline: true };
    if (chart.against === "k" && last > 8) {
      const powers = Array.from({ length: Math.floor(Math.log2(last)) + 1 }, (_, power) => 2 ** power);
      return { ...axis, type: "log", tickvals: powers };
    }
    return last - first <= 8 ? { ...axis, dtick: 1, tickformat: "d" } : axis;
  }

  function yAxis(chart, lines) {
    const values = lines.flatMap(({ curve }) => [...curve.y, ...(curve.band ?? []).flat()]);
    const top = values.reduce((a, b) => Math.max(a, b), 0);
    const zero = values.every((value) => value === 0);
    const range = zero || (chart.scale === "share" && top > 0.6 && top <= 1) ? { range: [-0.03, 1.04] } : {};
    if (chart.scale === "log") {
      const within = (factor) => values.every((value) => value * factor > top);
      if (within(30)) return { rangemode: "tozero" };
      return { type: "log", dtick: within(1e7) ? 1 : null, exponentformat: "e" };
    }
    if (chart.scale === "share") return { rangemode: "tozero", tickformat: ".3~%", ...range };
    return { rangemode: chart.scale === "from_zero" ? "tozero" : "normal", exponentformat: "e", ...range };
  }

  const chartOf = (element) => report.charts[element.dataset.section][element.dataset.chart];
  const shownLines = (chart) => chart.lines.filter((line) => !hidden.has(line.experiment));

  // Sentences on the marks that these charts have now, besides plain lines.
  function marks(charts) {
    const each = charts.map(shownLines);
    const lines = each.flat();
    const width = Math.max(1, ...lines.map(({ curve }) => curve.width));
    const roomy = each.filter((some) => some.length <= CROWDED).flat();
    const band = report.seeds
      ? "A line with a band is the mean over seeds, and the band runs from the lowest seed to the highest."
      : "The band is the range of those steps.";
    return [
      width > 1 && `A point is the mean of up to ${width} steps.`,
      lines.some(({ curve }) => curve.band) && band,
      roomy.some(({ curve }) => curve.intervals?.some(Boolean)) &&
        "Whiskers are 95% confidence intervals over the prompts.",
      lines.some((line) => line.dotted) && "A dotted line is the first evaluation.",
    ].filter(Boolean);
  }

  // Plotly gives a legend at most half of a chart's height, and scrolls the other names out of sight.
  async function plot(element, traces, frame, height) {
    const draw = (total) => {
      element.style.height = `${total}px`;
      return Plotly.react(element, traces, { ...frame, width: element.clientWidth, height: total }, CONFIG);
    };
    await draw(element.layout?.height ?? height + 20 * frame.showlegend);
    const names = [...element.querySelectorAll(".legendtext")].map((name) => name.getBoundingClientRect());
    const legend = names.length ? Math.max(...names.map((box) => box.bottom)) - names[0].top + 6 : 0;
    const needed = Math.round(Math.max(height + legend, 2 * legend + 30));
    if (Math.abs(needed - element.layout.height) > 4) await draw(needed);
  }

  async function drawLines(element) {
    const [chart, view] = [chartOf(element), views.get(element)];
    const lines = shownLines(chart);
    const crowded = lines.length > CROWDED;
    const traces = [
      ...lines.flatMap((line, n) => (line.curve.band ? [bandTrace(line, `${n}`)] : [])),
      ...lines.map((line, n) => lineTrace(line, `${n}`, chart, crowded)),
    ];
    const frame = { ...layout(chart.legend), hovermode: crowded ? "closest" : "x unified" };
    Object.assign(frame.xaxis, xAxis(chart), { spikethickness: 1, spikecolor: theme("muted") });
    Object.assign(frame.yaxis, yAxis(chart, lines));
    for (const name of ["x", "y"]) {
      // The view has the say, so plotly must not put back a range of its own.
      frame[`${name}axis`].uirevision = String(view[name]);
      if (view[name]) Object.assign(frame[`${name}axis`], { range: [...view[name]], autorange: false });
    }
    await plot(element, traces, frame, chart.legend ? 200 : 220);
    view.drawn();
  }

  // The picture leaves the page, so it gets its own title, legend and background.
  async function download(element) {
    const chart = element.id === "time" ? { title: "Where the time went", caption: "", lines: [] } : chartOf(element);
    const notes = [chart.caption, chart.source, ...marks([chart])].filter(Boolean);
    const lines = shownLines(chart);
    const data = structuredClone(element.data);
    const named = data.filter((trace) => trace.name);
    lines.forEach((line, n) => (named[n].name = label(line.name, 120)));
    const top = 50 + 18 * notes.length;
    const [width, height] = [1000, top + Math.max(element.layout.height, 380) + 22 * named.length];
    const frame = structuredClone(element.layout);
    const text = [`<b>${label(chart.title, 100)}</b>`, ...notes.map((note) => label(note, 130))].join("<br>");
    Object.assign(frame, { width, height, showlegend: true, paper_bgcolor: theme("card") });
    frame.font.size = 13;
    frame.margin.t = top;
    frame.title = { text, font: { size: 13, color: theme("text") }, x: 0.02, y: 1 - 24 / height, yanchor: "top" };
    frame.legend = { x: 0, y: 0, yref: "container", yanchor: "bottom", traceorder: "normal", maxheight: 5000 };
    const filename = chart.title.replace(/[^\p{L}\p{N}@]+/gu, "-");
    await Plotly.downloadImage({ data, layout: frame }, { format: "png", width, height, scale: 2, filename });
  }

  function drawTime(element) {
    const shown = [...report.experiments.keys()].filter((number) => !hidden.has(number));
    const narrow = element.clientWidth < 640;
    const totals = shown.map((number) => report.seconds.reduce((sum, [, seconds]) => sum + seconds[number], 0));
    const traces = report.seconds.map(([part, seconds], n) => ({
      type: "bar",
      orientation: "h",
      name: part,
      y: shown.map((_, row) => row),
      x: shown.map((number) => seconds[number]),
      text: shown.map((number, row) => `${Math.round((100 * seconds[number]) / (totals[row] || 1))}%`),
      textposition: "inside",
      insidetextanchor: "middle",
      textangle: 0,
      marker: { color: ["#3b5b92", "#e9b44c", "#9b7ebd", "#50a2a7", "#1f6f78", "#d1737b", "#adb5bd"][n] },
      hovertemplate: "%{fullData.name}: <b>%{x:.3~r} s</b>, %{text}<extra></extra>",
    }));
    const named = report.experiments.length > 1;
    const above = named && narrow; // there is no room for a name beside its bar
    const frame = { ...layout(true), barmode: "stack", dragmode: false, uniformtext: { mode: "hide", minsize: 10 } };
    Object.assign(frame.margin, { l: 16, b: 30 });
    Object.assign(frame.xaxis, { ticksuffix: " s" });
    Object.assign(frame.yaxis, {
      range: [shown.length - 0.5, above ? -0.8 : -0.5],
      showgrid: false,
      showticklabels: named && !above,
      ticklabelstandoff: 6,
      tickvals: shown.map((_, row) => row),
      ticktext: shown.map((number) => label(report.experiments[number])),
    });
    if (above) {
      const place = { xref: "paper", x: 0, xanchor: "left", yanchor: "bottom", showarrow: false };
      frame.annotations = frame.yaxis.ticktext.map((text, row) => ({ ...place, text, y: row - 0.22 }));
      frame.bargap = 0.55;
    }
    return plot(element, traces, frame, 80 + (above ? 44 : 30) * shown.length);
  }

  // One chart at a time, the nearest first, so that the page answers while the rest are drawn.
  const stale = new Set();
  let drawing = false;

  async function drawStale() {
    if (drawing) return;
    drawing = true;
    document.body.setAttribute("aria-busy", "true");
    const distance = (element) => Math.abs(element.getBoundingClientRect().top - innerHeight / 3);
    for (;;) {
      const open = [...stale].filter((element) => !element.closest("details:not([open])"));
      if (!open.length) break;
      const element = open.reduce((a, b) => (distance(b) < distance(a) ? b : a));
      stale.delete(element);
      try {
        await (element.id === "time" ? drawTime : drawLines)(element);
      } catch (error) {
        console.error(error);
      }
      await new Promise((resume) => setTimeout(resume));
    }
    drawing = false;
    document.body.setAttribute("aria-busy", "false");
  }

  const buttons = [...document.querySelectorAll("#legend button")];
  const charts = [...document.querySelectorAll(".chart")];

  function redraw() {
    buttons.forEach((button, number) => button.setAttribute("aria-pressed", !hidden.has(number)));
    for (const note of document.querySelectorAll(".marks")) {
      note.textContent = marks([...note.closest("section").querySelectorAll(".chart")].map(chartOf)).join(" ");
    }
    refresh(...charts);
  }

  function refresh(...elements) {
    elements.forEach((element) => stale.add(element));
    drawStale();
  }

  const resized = new ResizeObserver((entries) => {
    const changed = entries.map(({ target }) => target).filter((x) => x.layout && x.layout.width !== x.clientWidth);
    if (changed.length) setTimeout(refresh, 0, ...changed);
  });
  for (const element of charts) {
    if (element.id !== "time") views.set(element, zoomable(element, () => refresh(element)));
    const save = element.closest("figure").querySelector("[data-action=download]");
    save.addEventListener("click", () => element.layout && download(element));
    resized.observe(element);
  }

  buttons.forEach((button, number) => {
    button.addEventListener("click", () => {
      if (!hidden.delete(number)) hidden.add(number);
      redraw();
    });
    button.addEventListener("dblclick", () => {
      const alone = hidden.size === buttons.length - 1 && !hidden.has(number);
      hidden.clear();
      if (!alone) buttons.forEach((_, other) => other !== number && hidden.add(other));
      redraw();
    });
  });
  for (const swatch of document.querySelectorAll(".swatch")) swatch.style.background = colour(swatch.dataset.colour);
  for (const details of document.querySelectorAll("details")) details.addEventListener("toggle", drawStale);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  redraw();
})();
