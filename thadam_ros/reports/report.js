// Opens a finding's evidence, and moves between the list of recordings and each one's section.
"use strict";

const drawn = new Set();

function spanShapes({ spans, tone }) {
  return spans.map(([x0, x1]) => ({ type: "rect", x0, x1, yref: "paper", y0: 0, y1: 1, fillcolor: `${TONES[tone]}22`, line: { color: TONES[tone], width: 1 }, layer: "below" }));
}

// Steps through the times at which a finding happens.
function addRepeats(box, spans, plots) {
  const bar = element("p", box, { className: "repeats" });
  const words = element("span", bar, { textContent: `Time 1 of ${spans.length}`, ariaLive: "polite" });
  let shown = 0;
  for (const [textContent, step] of [["Previous", spans.length - 1], ["Next", 1]]) {
    const onclick = () => {
      shown = (shown + step) % spans.length;
      const [start, end] = spans[shown];
      const margin = Math.max((end - start) / 4, 1.5);
      plots.zoom(start - margin, end + margin);
      words.textContent = `Time ${shown + 1} of ${spans.length}`;
    };
    element("button", bar, { textContent, onclick });
  }
}

function drawSection(section) {
  if (drawn.has(section) || !section.querySelector(".plots")) return;
  drawn.add(section);
  const plots = new Plots(section);
  let open = null;

  const close = () => {
    open.panels.forEach((panel) => plots.remove(panel));
    open.box.remove();
    open.button.ariaExpanded = "false";
    open = null;
  };

  for (const button of section.querySelectorAll("button[data-finding]")) {
    button.onclick = () => {
      const wasOpen = open?.button === button;
      if (open) close();
      if (wasOpen) return;
      const evidence = plots.data.evidence[button.dataset.finding];
      const box = element("div", button.parentElement, { className: "evidence" });
      plots.zoom(...(evidence.view ?? plots.data.range));
      const panels = evidence.panels ?? plots.data.panels.filter((own) => own.isRates);
      open = { button, box, panels: panels.map((panel) => plots.add(panel, box, spanShapes(evidence))) };
      if (evidence.spans.length > 1) addRepeats(box, evidence.spans, plots);
      for (const tree of evidence.tree ? section.querySelectorAll(".tf-tree") : []) box.append(tree.cloneNode(true));
      if (!box.children.length) element("p", box, { textContent: "There are no messages to draw." });
      button.ariaExpanded = "true";
      button.parentElement.scrollIntoView({ block: box.offsetHeight > innerHeight - 140 ? "start" : "nearest" });
    };
  }
  for (const button of section.querySelectorAll("button[data-seconds]")) {
    button.onclick = () => {
      plots.zoom(Number(button.dataset.seconds) - 1, Number(button.dataset.seconds) + 1);
      section.querySelector(".plots").scrollIntoView();
    };
  }
}

function makeSortable(table) {
  const rows = [...table.tBodies[0].rows];
  const headers = [...table.tHead.rows[0].cells];
  headers.forEach((header, column) => {
    const keyOf = (row) => row.cells[column].firstElementChild?.dataset.key ?? row.cells[column].textContent;
    const button = Object.assign(document.createElement("button"), { textContent: header.textContent });
    header.replaceChildren(button);
    header.ariaSort = button.textContent === "result" ? "ascending" : null;
    button.onclick = () => {
      const sign = header.ariaSort === "ascending" ? -1 : 1;
      for (const other of headers) other.ariaSort = null;
      header.ariaSort = sign > 0 ? "ascending" : "descending";
      const { compare } = new Intl.Collator("en", { numeric: true });
      table.tBodies[0].append(...[...rows].sort((a, b) => sign * compare(keyOf(a), keyOf(b))));
    };
  });
}

function showChosen(event) {
  const list = document.getElementById("recordings");
  const sections = [...document.querySelectorAll("section")];
  const former = sections.find((own) => !own.hidden);
  const chosen = list ? sections.find((own) => `#${own.id}` === location.hash) : sections[0];
  for (const section of sections) section.hidden = section !== chosen;
  if (list) list.hidden = Boolean(chosen);
  if (chosen) drawSection(chosen);
  if (!event || !list) return;
  if (chosen) scrollTo(0, 0);
  (chosen ? chosen.querySelector("h2") : list.querySelector(`a[href="#${former?.id}"]`))?.focus();
}

document.querySelectorAll(".overview").forEach(makeSortable);
addEventListener("hashchange", showChosen);
showChosen();
