// Zooming a chart's x axis with its buttons, the keyboard or two fingers. A mouse drag is plotly's own.
"use strict";

// Calls `redraw` when the zoom has changed. The result holds the axes' ranges, so that a zoom outlasts any redraw.
function zoomable(element, redraw) {
  const KEYS = { "+": "in", "=": "in", "-": "out", 0: "reset", ArrowLeft: "left", ArrowRight: "right" };
  const MOST = 1000; // times the whole range
  const figure = element.closest("figure");
  const button = (action) => figure.querySelector(`[data-action=${action}]`);
  const view = { x: null, y: null, whole: null };
  const current = () => view.x ?? view.whole;

  function set(x, y = null) {
    Object.assign(view, { x, y });
    const focused = document.activeElement;
    for (const action of ["out", "left", "right", "reset"]) button(action).hidden = !x && !y;
    if (focused.hidden) button("in").focus();
  }

  // Scales the range about the point at the share `about` of it, and then shifts it by a share of its new width.
  function move([low, high], scale, shift = 0, about = 0.5) {
    const [first, last] = view.whole;
    const width = Math.max((high - low) * scale, (last - first) / MOST);
    const start = Math.min(Math.max(low + about * (high - low - width) + shift * width, first), last - width);
    set(width < 0.999 * (last - first) ? [start, start + width] : null);
    redraw();
  }

  function act(action) {
    const moves = { in: [0.5], out: [2], left: [1, -0.25], right: [1, 0.25], reset: [MOST] };
    if (view.whole && moves[action]) move(action === "reset" ? view.whole : current(), ...moves[action]);
  }

  figure.addEventListener("click", (event) => act(event.target.dataset.action));
  figure.addEventListener("keydown", (event) => {
    if (!KEYS[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    act(KEYS[event.key]);
  });

  let pinch = null;
  function fingers({ touches: [a, b] }) {
    const { left, width } = element.querySelector(".nsewdrag").getBoundingClientRect();
    const apart = Math.max(Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY), 1);
    return { apart, at: ((a.clientX + b.clientX) / 2 - left) / width };
  }

  function touch(event) {
    if (event.touches.length !== 2 || !view.whole) return;
    if (event.cancelable) event.preventDefault();
    const now = fingers(event);
    if (event.type === "touchstart") pinch = { ...now, range: current() };
    else if (pinch) move(pinch.range, pinch.apart / now.apart, pinch.at - now.at, pinch.at);
  }
  for (const type of ["touchstart", "touchmove"]) {
    element.addEventListener(type, touch, { capture: true, passive: false });
  }

  element.addEventListener("pointerdown", () => (pinch = null), { capture: true });

  view.drawn = () => {
    if (!view.whole) {
      // Plotly takes the lifting of two fingers for a double click.
      element.on("plotly_doubleclick", () => pinch || act("reset"));
      element.on("plotly_relayout", (change) => {
        const range = (axis) => (`${axis}.range[0]` in change ? [...element.layout[axis].range] : null);
        if (range("xaxis") || range("yaxis")) set(range("xaxis") ?? view.x, range("yaxis") ?? view.y);
      });
    }
    if (!view.x) view.whole = [...element.layout.xaxis.range];
  };
  return view;
}
