// Draws the panels that each section carries as JSON, and keeps their time axes together.
"use strict";

const TONES = { ok: "#7cbf8c", warning: "#eaa93b", error: "#d2483a", stale: "#9aa5b1" };
const COLOURS = ["#3b6ea5", "#e07b28", "#3f9b5b", "#c8473f", "#8866b5", "#8c6650", "#d26fb4", "#6b7785", "#a3a327", "#27a9bd"];
const DASHES = ["solid", "dash", "dot"];
const STRIP_PIXELS = { spans: 30, rates: 44 };
const CONFIG = { responsive: true, displayModeBar: false, showSendToCloud: false, doubleClick: false };

// Plotly reads tags and entities in every label and hover text.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const wrapped = (text) => text.replace(/\s+/g, " ").replace(/(.{1,44})( |$)/g, "$1\n").trim().split("\n").map(plain).join("<br>");

function element(name, parent, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(name), properties));
}

function baseLayout(height, range) {
  return {
    height,
    margin: { l: 52, r: 12, t: 6, b: 36 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#323f4b" },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { align: "left" },
    xaxis: { range: [...range], zeroline: false, exponentformat: "none", title: { text: "seconds into the recording, in log time", standoff: 4 } },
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
    traces.push({ x: row.ticks, y: row.ticks.map(() => base + thickness / 2), mode: "markers", marker, hoverinfo: "x" });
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

function strips(panel, range, width) {
  const count = panel.rows.length;
  const hasRates = panel.rows.some((row) => row.y);
  const pixels = hasRates ? STRIP_PIXELS.rates : STRIP_PIXELS.spans;
  const thickness = (pixels - 20) / pixels;
  const fits = Math.floor((width - 70) / 6.5);
  const layout = baseLayout(count * pixels + 44, range);
  layout.yaxis = { range: [-0.1, count], visible: false, fixedrange: true };
  layout.annotations = panel.rows.map((row, i) => ({
    text: plain(row.label.length > fits ? `${row.label.slice(0, fits / 2 - 1)}…${row.label.slice(-fits / 2)}` : row.label),
    x: 0, xref: "paper", xanchor: "left", y: count - 1 - i + thickness, yanchor: "bottom", showarrow: false,
  }));
  return [panel.rows.flatMap((row, i) => stripTraces(row, count - 1 - i, thickness)), layout];
}

// A line is not drawn across a silence.
function broken(row) {
  const steps = row.x.slice(1).map((x, i) => x - row.x[i]).sort((a, b) => a - b);
  const longest = 10 * steps[Math.floor(steps.length * 0.9)];
  const isGap = (i) => i > 0 && longest > 0 && row.x[i] - row.x[i - 1] > longest;
  const cut = (values) => values.flatMap((value, i) => (isGap(i) ? [null, value] : [value]));
  return { x: cut(row.x), y: cut(row.y) };
}

function lines(panel, range) {
  const isMap = panel.kind === "map";
  const layout = baseLayout(isMap ? 340 : 230, range);
  layout.yaxis.title = { text: panel.axes[1], standoff: 4 };
  if (isMap) {
    layout.xaxis = { title: { text: panel.axes[0], standoff: 4 }, zeroline: false };
    Object.assign(layout.yaxis, { scaleanchor: "x", fixedrange: false });
  }
  const traces = panel.rows.map((row, i) => ({
    ...(isMap ? { x: row.x, y: row.y } : broken(row)),
    text: plain(row.label),
    hoverinfo: "x+y+text",
    mode: isMap || row.x.length < 30 ? "lines+markers" : "lines",
    marker: { size: isMap ? row.x.map((_, point) => (point ? 0 : 9)) : 4, opacity: 1 },
    line: { width: 1.3, color: COLOURS[i % COLOURS.length], dash: DASHES[Math.floor(i / COLOURS.length)] },
  }));
  return [traces, layout];
}

function addLegend(panel, parent, plot) {
  const legend = parent.insertBefore(Object.assign(document.createElement("div"), { className: "legend" }), plot);
  panel.rows.forEach((row, i) => {
    const button = element("button", legend, { ariaPressed: "true" });
    element("i", button).style.background = COLOURS[i % COLOURS.length];
    button.append(row.label);
    button.onclick = () => {
      const visible = button.ariaPressed === "false";
      button.ariaPressed = String(visible);
      Plotly.restyle(plot, { visible }, i);
    };
  });
}

function drawSection(section) {
  const holder = section.querySelector(".plots");
  if (!holder || holder.children.length) return;
  const { range, panels } = JSON.parse(section.querySelector("script").textContent);
  const timed = [];
  const controls = element("div", holder, { className: "zoomed", hidden: true });
  const zoom = (start, end) => {
    controls.hidden = start === range[0] && end === range[1];
    for (const plot of timed) {
      const [shownStart, shownEnd] = plot.layout.xaxis.range;
      if (shownStart !== start || shownEnd !== end) Plotly.update(plot, {}, { "xaxis.range": [start, end] });
    }
  };
  element("button", controls, { textContent: "Show the whole recording", onclick: () => zoom(...range) });
  if (panels.length) element("p", holder, { textContent: "Drag across a plot to zoom them all, or choose a finding to go to it." });
  const timeHolder = element("div", holder);
  const mapHolder = element("div", holder, { className: "maps" });

  for (const panel of panels) {
    const isMap = panel.kind === "map";
    const box = element("div", isMap ? mapHolder : timeHolder);
    element("h3", box, { textContent: panel.title });
    if (panel.note) element("p", box, { textContent: panel.note });
    const plot = element("div", box, { className: isMap ? "map" : "timed" });
    const [traces, layout] = panel.kind === "strips" ? strips(panel, range, box.clientWidth) : lines(panel, range);
    plot.style.height = `${layout.height}px`;
    if (panel.kind !== "strips") addLegend(panel, box, plot);
    Plotly.newPlot(plot, traces, layout, isMap ? { ...CONFIG, doubleClick: "autosize" } : CONFIG);
    if (isMap) continue;
    timed.push(plot);
    plot.on("plotly_relayout", () => zoom(...plot.layout.xaxis.range));
    plot.on("plotly_doubleclick", () => zoom(...range));
  }

  for (const button of section.querySelectorAll("button[data-start]")) {
    button.onclick = () => {
      const [start, end] = [Number(button.dataset.start), Number(button.dataset.end)];
      const margin = Math.max((end - start) / 10, Math.min(1, (range[1] - range[0]) / 10));
      zoom(start - margin, end + margin);
      timeHolder.scrollIntoView();
    };
  }
}

function showChosen() {
  const sections = [...document.querySelectorAll("section")];
  const chosen = sections.length === 1 ? sections[0] : sections.find((own) => `#${own.id}` === location.hash);
  for (const section of sections) section.hidden = section !== chosen;
  for (const link of document.querySelectorAll(".overview a")) {
    link.closest("tr").classList.toggle("chosen", link.hash === location.hash);
  }
  if (!chosen) return;
  drawSection(chosen);
  if (sections.length > 1) chosen.scrollIntoView();
}

addEventListener("hashchange", showChosen);
showChosen();
