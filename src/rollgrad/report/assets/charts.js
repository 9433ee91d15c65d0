// Draws the charts that charts.py describes.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);

(() => {
  const COLOURS = [
    "#2f6fde", "#f08c00", "#2b9e5f", "#dc3d43", "#8e5bd9", "#12a5b8",
    "#e064b0", "#96663a", "#98ab13", "#7b8696", "#7db4f5", "#f4a08a",
  ];
  const DASHES = ["solid", "dash", "longdashdot"];
  const CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["resetScale2d", "toImage"]] };
  const hidden = new Set();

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
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
      hoverlabel: { bgcolor: theme("card"), bordercolor: theme("rule"), font: { color: theme("text") }, namelength: -1 },
      modebar: { bgcolor: "rgba(0,0,0,0)", color: theme("muted"), activecolor: theme("text") },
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
      name: label(name),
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

  function drawLines(element) {
    const chart = report.charts[element.dataset.section][element.dataset.chart];
    const lines = chart.lines.filter((line) => !hidden.has(line.experiment));
    const crowded = lines.length > 8;
    const traces = [
      ...lines.flatMap((line, n) => (line.curve.band ? [bandTrace(line, `${n}`)] : [])),
      ...lines.map((line, n) => lineTrace(line, `${n}`, chart, crowded)),
    ];
    const frame = { ...layout(chart.legend), hovermode: crowded ? "closest" : "x unified" };
    Object.assign(frame.xaxis, xAxis(chart), { spikethickness: 1, spikecolor: theme("muted") });
    Object.assign(frame.yaxis, yAxis(chart, lines));
    return Plotly.react(element, traces, frame, CONFIG);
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
    const height = (narrow ? 150 : 100) + 30 * shown.length;
    element.style.height = `${height}px`;
    const frame = { ...layout(true), barmode: "stack", height, uniformtext: { mode: "hide", minsize: 10 } };
    Object.assign(frame.margin, { l: 16, b: 30 });
    Object.assign(frame.xaxis, { ticksuffix: " s" });
    Object.assign(frame.yaxis, {
      autorange: "reversed",
      showgrid: false,
      showticklabels: report.experiments.length > 1,
      ticklabelstandoff: 6,
      tickvals: shown.map((_, row) => row),
      ticktext: shown.map((number) => label(report.experiments[number], narrow ? 18 : 48)),
    });
    return Plotly.react(element, traces, frame, CONFIG);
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

  function redraw() {
    buttons.forEach((button, number) => button.setAttribute("aria-pressed", !hidden.has(number)));
    document.querySelectorAll(".chart").forEach((element) => stale.add(element));
    drawStale();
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
