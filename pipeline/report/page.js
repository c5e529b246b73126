"use strict";
// One graph and one of its kernels are open at a time. Equal `data-at`s mean one line of source.
const all = (query, root = document) => [...root.querySelectorAll(query)];
const graphs = document.querySelector("select");
const isShown = (element) => !element.closest("[hidden]");
let openKernel = null;
let chosen = null;

function mark(name, elements) {
  for (const element of all(`.${name}`)) element.classList.remove(name);
  for (const element of elements) element.classList.add(name);
}

function open(graph, kernel) {
  graphs.value = graph;
  openKernel = kernel ?? all(`nav [data-graph="${graph}"] [data-opens]`)[0]?.dataset.opens;
  for (const part of all("[data-graph]")) part.hidden = part.dataset.graph !== graph;
  for (const part of all("[data-kernel]")) part.hidden = part.dataset.kernel !== openKernel;
  mark("open", all(`[data-opens="${openKernel}"]`));
  const lines = all(`aside [data-kernel="${openKernel}"] [data-at]`);
  mark("fused", lines.flatMap((line) => all(`#source [data-at="${line.dataset.at}"]`)));
}

// Scrolls up or down, unless one of the elements can be seen already.
function reveal(elements, scroller) {
  const frame = scroller.getBoundingClientRect();
  const boxes = elements.map((element) => element.getBoundingClientRect());
  const isInView = (box) => box.top >= frame.top + 24 && box.top <= frame.top + frame.height * 0.8;
  if (!boxes.length || boxes.some(isInView)) return;
  scroller.scrollTop += boxes[0].top - frame.top - frame.height / 4;
}

// The pane that was clicked in stays where it is.
function choose(at, still) {
  chosen = at;
  mark("chosen", all(`[data-at="${at}"]`));
  for (const pane of all(".pane").filter((pane) => isShown(pane) && pane !== still)) {
    reveal(all(".chosen", pane).filter(isShown), pane.querySelector(".scroll"));
  }
}

// Opens a kernel that was made from a line, or else a graph; those now open come first.
function follow(at) {
  const owners = (query) =>
    all(`${query} [data-at="${at}"]`).map((line) => line.closest("[data-kernel], [data-graph]").dataset);
  const graphOf = (owner) => owner.graph ?? owner.kernel.split(".")[0];
  const kernels = owners("aside [data-kernel]");
  const candidates = [...kernels, ...owners("main [data-kernel]"), ...owners("main [data-graph]")];
  const best =
    kernels.find((owner) => owner.kernel === openKernel) ??
    candidates.find((owner) => graphOf(owner) === graphs.value) ??
    candidates[0];
  if (best && (best.kernel || best.graph !== graphs.value)) open(graphOf(best), best.kernel);
  const boxes = all(best?.kernel ? ".node.open" : `.node[data-at="${at}"]`).filter(isShown);
  reveal(boxes, document.querySelector("nav .scroll"));
}

function activate(target) {
  const element = target.closest(".node, [data-at]");
  if (!element) return;
  const { at, opens, row } = element.dataset;
  if (opens) open(graphs.value, opens);
  else if (!row && !element.closest("[data-kernel]")) follow(at);
  const edges = row ? all(`[data-ends~="${row}"]`, element.closest("svg")) : [];
  mark("near", edges);
  choose(at, element.closest(".pane"));
}

function layOut() {
  for (const box of all("form input[value]")) document.getElementById(box.value).hidden = !box.checked;
  document.body.classList.toggle("wrap", document.getElementById("wrap").checked);
  choose(chosen);
}

function openChosenGraph() {
  open(graphs.value);
  document.querySelector("nav .scroll").scrollTop = 0;
  choose(all(".node.open")[0]?.dataset.at);
}

document.addEventListener("click", (event) => activate(event.target));
document.addEventListener("keydown", (event) => event.key === "Enter" && activate(event.target));
document.querySelector("form").addEventListener("change", layOut);
graphs.addEventListener("change", openChosenGraph);
layOut();
openChosenGraph();
