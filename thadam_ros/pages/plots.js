// Draws the panels that a section carries as JSON, and keeps their time axes together.
"use strict";

const TONES = { ok: "#7cbf8c", warning: "#eaa93b", error: "#d2483a", stale: "#9aa5b1", note: "#9aa5b1" };
const COLOURS = ["#3b6ea5", "#e07b28", "#3f9b5b", "#c8473f", "#8866b5", "#8c6650", "#d26fb4", "#6b7785", "#a3a327", "#27a9bd"];
const DASHES = [[], [8, 4], [2, 3], [9, 3, 2, 3]];
const STRIP_PIXELS = { spans: 30, rates: 44 };
const MOST_MARKED_POINTS = 80;
const CONFIG = { responsive: true, displayModeBar: false, showSendToCloud: false, doubleClick: false, showTips: false };

// Plotly reads tags and entities in every label and hover text.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const wrapped = (text) => text.replace(/\s+/g, " ").replace(/(.{1,44})( |$)/g, "$1\n").trim().split("\n").map(plain).join("<br>");

function element(name, parent, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(name), properties));
}

// No two lines of a plot have both the same colour and the same dashes.
function lookOf(number) {
  const round = Math.floor(number / COLOURS.length);
  const colour = round < DASHES.length ? COLOURS[number % COLOURS.length] : `hsl(${(number * 137.5) % 360}, 60%, ${30 + 8 * (number % 3)}%)`;
  return { colour, dashes: DASHES[round % DASHES.length] };
}

function addKey(parent, number) {
  const { colour, dashes } = lookOf(number);
  const line = `<path d="M0 4H28" stroke="${colour}" stroke-width="3" stroke-dasharray="${dashes.join(" ") || "none"}"/>`;
  parent.insertAdjacentHTML("beforeend", `<svg class="key" width="28" height="8" aria-hidden="true">${line}</svg>`);
}

// How many of some rising numbers are below `value`.
function countBelow(numbers, value) {
  let [low, high] = [0, numbers.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (numbers[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

function baseLayout(height, range, clock) {
  return {
    height,
    margin: { l: 56, r: 12, t: 6, b: 36 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#323f4b" },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { align: "left", namelength: -1 },
    xaxis: { range: [...range], zeroline: false, exponentformat: "none", title: { text: plain(clock), standoff: 4 } },
    yaxis: { fixedrange: true, zeroline: false, exponentformat: "e", minexponent: 5 },
  };
}

function stripTraces(row, base, thickness) {
  const traces = [];
  if (row.y) {
    const peak = Math.max(...row.y) || 1;
    const outline = { x: [row.x[0], ...row.x, row.x.at(-1)], y: [base, ...row.y.map((y) => base + (thickness * y) / peak), base] };
    const text = ["", ...row.y.map((y) => `${y} Hz`), ""];
    traces.push({ ...outline, text, mode: "lines", fill: "toself", fillcolor: "#c5d6ea", hoveron: "points", hoverinfo: "x+text", line: { shape: "hv", width: 1, color: COLOURS[0] } });
  }
  if (row.ticks) {
    const marker = { symbol: "line-ns-open", size: 12, color: COLOURS[0] };
    traces.push({ x: row.ticks, y: row.ticks.map(() => base + thickness / 2), mode: "markers", marker, text: wrapped(row.label), hoverinfo: "x+text" });
  }
  // Errors are drawn last, on top. The outline keeps a moment visible at any zoom.
  for (const span of [...(row.spans ?? [])].sort((a, b) => (a.tone === "error") - (b.tone === "error"))) {
    const x = span.times.flatMap(([start, end]) => [start, start, end, end, start, null]);
    const y = span.times.flatMap(() => [base, base + thickness, base + thickness, base, base, null]);
    const colour = TONES[span.tone];
    const fillcolor = colour + (row.y || row.ticks ? "40" : "b0");
    traces.push({ x, y, mode: "lines", fill: "toself", fillcolor, line: { color: colour, width: 2 }, text: wrapped(span.text), hoveron: "points+fills", hoverinfo: "text" });
  }
  return traces;
}

function strips(panel, layout, width) {
  const count = panel.rows.length;
  const pixels = panel.rows.some((row) => row.y) ? STRIP_PIXELS.rates : STRIP_PIXELS.spans;
  const thickness = (pixels - 20) / pixels;
  const fits = Math.floor((width - 74) / 6.5);
  layout.height = count * pixels + 44;
  layout.yaxis = { range: [-0.1, count], visible: false, fixedrange: true };
  layout.annotations = panel.rows.map((row, i) => ({
    text: plain(row.label.length > fits ? `${row.label.slice(0, fits / 2 - 1)}…${row.label.slice(-fits / 2)}` : row.label),
    x: 0, xref: "paper", xanchor: "left", y: count - 1 - i + thickness, yanchor: "bottom", showarrow: false,
  }));
  return panel.rows.flatMap((row, i) => stripTraces(row, count - 1 - i, thickness));
}

function lineStyle(number) {
  const { colour, dashes } = lookOf(number);
  return { width: 1.4, color: colour, dash: dashes.map((pixels) => `${pixels}px`).join(",") || "solid" };
}

// The panels of a page that has only plots share the screen. `among` is how many they are.
const heightOf = (panel, least) => (panel.among ? Math.max(least, Math.min(innerHeight - 220, 640) / panel.among) : least);

function paths(panel, layout) {
  layout.height = heightOf(panel, 340);
  layout.xaxis = { title: { text: plain(panel.axes[0]), standoff: 4 }, zeroline: false };
  Object.assign(layout.yaxis, { title: { text: plain(panel.axes[1]), standoff: 4 }, scaleanchor: "x", fixedrange: false });
  return panel.rows.map((row, i) => ({
    x: row.x, y: row.y, name: plain(row.label), text: wrapped(row.label), hoverinfo: "x+y+text", mode: "lines+markers", line: lineStyle(i),
    marker: { size: row.y.map((_, point) => (point ? 4 * isAlone(row.y, point) : 9)), opacity: 1, line: { width: 0 } },
  }));
}

const isAlone = (values, point) => (values[point - 1] ?? null) === null && (values[point + 1] ?? null) === null;

// A trace for each row, and then one for the points of each row that no line would show.
function lines(panel, layout) {
  layout.height = heightOf(panel, 230);
  layout.hovermode = false;
  layout.yaxis.title = { text: plain(panel.axes[1]), standoff: 4 };
  if (panel.levels) Object.assign(layout.yaxis, { tickvals: Object.keys(panel.levels), ticktext: Object.values(panel.levels) });
  layout.yaxis2 = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
  const drawn = panel.rows.map((row, i) => {
    const gaps = new Set(row.gaps);
    const cut = (values) => values.flatMap((value, point) => (gaps.has(point) ? [null, value] : [value]));
    const line = { ...lineStyle(i), shape: row.held ? "hv" : "linear" };
    return { x: cut(row.x), y: cut(row.y), name: plain(row.label), mode: panel.apart ? "markers" : "lines", line, marker: { size: 5, color: line.color } };
  });
  const lone = drawn.map(({ x, y, marker }) => {
    const points = [...y.keys()].filter((point) => y[point] !== null && isAlone(y, point));
    return { x: points.map((point) => x[point]), y: points.map((point) => y[point]), mode: "markers", marker, showlegend: false };
  });
  const holes = panel.rows.map((row, i) => {
    const x = panel.marksNaN ? row.x.filter((_, point) => row.y[point] === null) : [];
    return { x, y: x.map(() => 0.04 + 0.06 * (i % 8)), yaxis: "y2", mode: "markers", marker: { symbol: "x", size: 7, color: lookOf(i).colour }, showlegend: false };
  });
  return [...drawn, ...lone, ...holes];
}

const placesIn = (row, [start, end]) => [countBelow(row.x, start), countBelow(row.x, end + 1e-9)];

// The values of a row that are in view, or else the two that its line there joins.
function valuesIn(row, range) {
  const [first, last] = placesIn(row, range);
  const isJoined = (point) => point > 0 && point < row.x.length && !row.gaps.includes(point);
  const isSparse = last - first < 2 || Boolean(row.held);
  return row.y.slice(first - (isSparse && isJoined(first)), last + (isSparse && isJoined(last)));
}

// A row's value at a moment: that of its nearest point, unless the moment is in a gap.
function valueAt(row, seconds, slack) {
  const next = countBelow(row.x, seconds);
  const isJoined = next > 0 && next < row.x.length && !row.gaps.includes(next);
  const isBefore = next === row.x.length || (next > 0 && (Boolean(row.held) || seconds - row.x[next - 1] <= row.x[next] - seconds));
  const nearest = next - isBefore;
  return isJoined || Math.abs(row.x[nearest] - seconds) <= slack ? row.y[nearest] : undefined;
}

// One plot, with its title, its legend and the values under the pointer.
class Panel {
  constructor(panel, parent, range, clock, shapes = []) {
    this.panel = panel;
    this.isShown = panel.rows.map(() => true);
    const box = element("div", parent, { className: "panel" });
    if (panel.title) element("h3", box, { textContent: panel.title });
    if (panel.note) element("p", box, { textContent: panel.note });
    if (panel.kind !== "strips") this.addLegend(box);
    const layout = { ...baseLayout(0, range, clock), shapes: [...shapes] };
    const traces = { strips, lines, map: paths }[panel.kind](panel, layout, box.clientWidth);
    if (panel.limit !== undefined) {
      layout.shapes.push({ type: "line", xref: "paper", x0: 0, x1: 1, y0: panel.limit, y1: panel.limit, line: { color: TONES.error, width: 1, dash: "dash" } });
    }
    this.plot = element("div", box, { className: panel.kind === "map" ? "map" : "timed", role: "group", ariaLabel: panel.title ?? "plot" });
    this.plot.style.height = `${layout.height}px`;
    if (panel.kind === "lines") this.lone = panel.rows.map((_, i) => ({ ...traces[panel.rows.length + i] }));
    Plotly.newPlot(this.plot, traces, layout, panel.kind === "map" ? { ...CONFIG, doubleClick: "autosize" } : CONFIG);
    if (panel.kind === "lines") this.addReadout(box);
    if (panel.kind !== "map") this.show(range);
    if (panel.showsFirst) this.showRows(panel.rows.map((_, i) => !i));
  }

  addLegend(box) {
    const legend = element("div", box, { className: "legend" });
    this.buttons = this.panel.rows.map((row, i) => {
      const button = element("button", legend, { ariaPressed: "true", title: "Double-click, or press Shift+Enter, to show this alone" });
      addKey(button, i);
      button.append(row.label);
      const isolate = () => {
        const isAlready = this.isShown.every((is, other) => is === (other === i));
        this.showRows(this.isShown.map((_, other) => isAlready || other === i));
      };
      // The two clicks of a double click undo each other.
      button.onclick = (event) => (event.shiftKey ? isolate() : this.showRows(this.isShown.map((is, other) => is !== (other === i))));
      button.ondblclick = isolate;
      return button;
    });
  }

  showRows(isShown) {
    this.isShown = isShown;
    this.buttons.forEach((button, i) => (button.ariaPressed = String(isShown[i])));
    Plotly.restyle(this.plot, { visible: this.plot.data.map((_, i) => isShown[i % isShown.length]) });
    if (this.panel.kind === "lines") this.show(this.range);
  }

  // Zoom the time axis, and fit the y axis to what is then in view.
  show(range) {
    this.range = range;
    const layout = { "xaxis.range": [...range] };
    if (this.panel.kind !== "lines") return void Plotly.update(this.plot, {}, layout);
    const inView = this.panel.rows.map((row) => valuesIn(row, range));
    let [low, high] = [this.panel.limit ?? Infinity, this.panel.limit ?? -Infinity];
    for (const value of [...inView.filter((_, i) => this.isShown[i]), this.panel.floor ?? []].flat()) {
      if (value !== null) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
    const margin = (high - low) * 0.08 || Math.abs(high) * 0.05 || 1;
    layout["yaxis.range"] = low <= high ? [low - margin, high + margin] : [-1, 1];
    // Plotly would draw a marker for each point of a line, in view or not.
    const marked = this.panel.rows.map((row, i) => {
      const [first, last] = placesIn(row, range);
      return last - first > MOST_MARKED_POINTS ? this.lone[i] : { x: row.x.slice(first, last), y: row.y.slice(first, last) };
    });
    Plotly.update(this.plot, { x: marked.map((own) => own.x), y: marked.map((own) => own.y) }, layout, marked.map((_, i) => marked.length + i));
  }

  addReadout(box) {
    const readout = element("div", box, { className: "readout", role: "tooltip", hidden: true });
    const area = () => this.plot.querySelector(".nsewdrag").getBoundingClientRect();
    const leave = () => (readout.hidden ||= !readout.matches(".docked"));
    const showAt = (x, y) => {
      const { left, width } = area();
      if (x < left || x > left + width) return void leave();
      readout.hidden = false;
      const perPixel = (this.range[1] - this.range[0]) / width;
      this.fillReadout(readout, this.range[0] + (x - left) * perPixel, perPixel);
      const place = (wanted, size, room) => `${Math.max(0, Math.min(wanted, room - size))}px`;
      const side = x < innerWidth / 2 ? x + 16 : x - 16 - readout.offsetWidth;
      readout.style.left = place(side, readout.offsetWidth, document.documentElement.clientWidth);
      readout.style.top = place(y + 16, readout.offsetHeight, innerHeight);
    };
    // With the keyboard, it is of the middle of the view.
    const showMiddle = () => this.plot.matches(":focus-visible") && showAt(area().left + area().width / 2, area().top);
    this.plot.tabIndex = 0;
    this.plot.onpointermove = (event) => showAt(event.clientX, event.clientY);
    this.plot.onpointerleave = this.plot.onblur = leave;
    this.plot.onkeyup = showMiddle;
  }

  fillReadout(readout, seconds, perPixel) {
    readout.replaceChildren();
    element("div", readout, { className: "moment", textContent: `${seconds.toFixed(Math.min(Math.max(Math.ceil(-Math.log10(perPixel)), 0), 9))} s` });
    this.panel.rows.forEach((row, i) => {
      if (!this.isShown[i]) return;
      const value = valueAt(row, seconds, 4 * perPixel);
      const text = value === null && this.panel.marksNaN ? "not finite" : (this.panel.levels?.[value] ?? value ?? "no value");
      const entry = element("div", readout, { className: "entry" });
      addKey(entry, i);
      element("span", entry, { textContent: row.label });
      element("span", entry, { className: "value", textContent: typeof text === "number" && !Number.isInteger(text) ? Number(text.toPrecision(10)) : text });
    });
    // One that the screen cannot hold, even in columns, stays under the plot.
    readout.className = "readout";
    for (const look of ["many", "docked"]) readout.classList.toggle(look, readout.offsetHeight > innerHeight);
  }
}

// Panels as one picture, each above the next.
function saveAsPicture(panels) {
  const layout = { font: panels[0].plot.layout.font, showlegend: true, legend: { orientation: "h", y: 1.02, yanchor: "bottom" }, margin: { l: 70, r: 20, t: 40, b: 50 } };
  const data = panels.flatMap(({ plot }, i) => {
    const axis = `y${i ? i + 1 : ""}`;
    const top = 1 - i / panels.length;
    layout[axis.replace("y", "yaxis")] = { ...plot.layout.yaxis, domain: [top - 0.92 / panels.length, top] };
    layout.xaxis = { ...plot.layout.xaxis, anchor: axis };
    return plot.data.filter((trace) => !trace.yaxis).map((trace) => ({ ...trace, yaxis: axis }));
  });
  Plotly.downloadImage({ data, layout }, { format: "png", width: 1200, height: Math.max(600, 250 * panels.length), filename: "plot" });
}

// All of a section's plots, and the buttons and the keys that zoom them.
class Plots {
  constructor(section) {
    this.data = JSON.parse(section.querySelector("script").textContent);
    this.range = this.data.range;
    this.timed = [];
    const holder = section.querySelector(".plots");
    this.isOfPaths = this.data.panels.some((own) => own.kind === "map" && own.among);
    const help = `Drag across a plot to zoom. From the keyboard, ${this.isOfPaths ? "" : "+ and − zoom, ← and → move, and "}0 shows everything.`;
    element("p", holder, { textContent: help });
    const timeHolder = element("div", holder);
    const mapHolder = element("div", holder, { className: this.isOfPaths ? "" : "maps" });
    this.maps = this.data.panels.filter((own) => own.kind === "map").map((own) => new Panel(own, mapHolder, this.range, ""));
    for (const panel of this.data.panels.filter((own) => own.kind !== "map")) this.add(panel, timeHolder);
    this.addControls(section);
  }

  add(data, parent, shapes) {
    const panel = new Panel(data, parent, this.range, this.data.clock, shapes);
    panel.plot.on("plotly_relayout", (change) => "xaxis.range[0]" in change || "xaxis.range[1]" in change ? this.zoom(...panel.plot.layout.xaxis.range) : null);
    panel.plot.on("plotly_doubleclick", () => this.reset());
    this.timed.push(panel);
    return panel;
  }

  remove(panel) {
    this.timed.splice(this.timed.indexOf(panel), 1);
    Plotly.purge(panel.plot);
  }

  zoom(start, end) {
    this.range = [start, end];
    for (const panel of this.timed) panel.show(this.range);
  }

  reset() {
    this.zoom(...this.data.range);
    for (const { plot } of this.maps) Plotly.relayout(plot, { "xaxis.autorange": true, "yaxis.autorange": true });
  }

  // Scale the view, and move it by a share of its width. It stays within the recording.
  move(scale, share) {
    const [first, last] = this.data.range;
    const [start, end] = this.range;
    const width = Math.max((end - start) * scale, 1e-5);
    if (width >= last - first) return this.zoom(first, last);
    const from = Math.max(first, Math.min((start + end - width) / 2 + share * width, last - width));
    this.zoom(from, from + width);
  }

  addControls(section) {
    const zooming = [
      { text: "+", name: "Zoom in", keys: ["+", "="], act: () => this.move(0.5, 0) },
      { text: "−", name: "Zoom out", keys: ["-"], act: () => this.move(2, 0) },
      { text: "←", name: "Earlier", keys: ["ArrowLeft"], act: () => this.move(1, -0.25) },
      { text: "→", name: "Later", keys: ["ArrowRight"], act: () => this.move(1, 0.25) },
    ];
    const showAll = { text: "Show all", name: "Show all of the recording", keys: ["0", "Escape"], act: () => this.reset() };
    const actions = [...(this.isOfPaths ? [] : zooming), showAll];
    if (this.data.panels[0]?.among) actions.push({ text: "Save PNG", name: "Save PNG", keys: [], act: () => saveAsPicture([...this.timed, ...this.maps]) });
    const bar = section.querySelector(".controls") ?? section.insertBefore(Object.assign(document.createElement("div"), { className: "controls" }), section.firstChild);
    for (const { text, name, act } of actions) element("button", bar, { textContent: text, ariaLabel: name, title: name, onclick: act });
    addEventListener("keydown", (event) => {
      const isTaken = section.hidden || event.ctrlKey || event.metaKey || event.altKey || (event.key.startsWith("Arrow") && event.target.closest?.(".scroll"));
      const action = !isTaken && actions.find((own) => own.keys.includes(event.key));
      if (!action) return;
      event.preventDefault();
      action.act();
    });
  }
}
