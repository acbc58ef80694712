// Nodes and their ranks, coloured by state. The whole grid is one tab stop; arrow keys move within it.

import { badge, el } from "./dom.js";

const DENSE = 64;
const troubled = (node) => node.states.some((state) => ["failed", "lost"].includes(state));

export function legend(job) {
  const counts = new Map();
  for (const state of job.nodes.flatMap((node) => node.states)) counts.set(state, (counts.get(state) ?? 0) + 1);
  return [...counts].map(([state, number]) => badge(state, `${number} ${state}`));
}

export function drawGrid(job, pick) {
  const dense = job.world_size > DENSE;
  // Among hundreds of nodes, the ones to look at come first.
  const nodes = dense ? job.nodes.toSorted((a, b) => troubled(b) - troubled(a)) : job.nodes;
  const cells = [];
  const cards = nodes.map((node) => {
    const ranks = node.ranks.map((rank, index) => {
      const label = `Rank ${rank} on ${node.host}: ${node.states[index]}`;
      const attributes = { id: `rank-${rank}`, class: `rank ${node.states[index]}`, title: label, "aria-label": label };
      return el("button", { ...attributes, tabindex: -1, onclick: () => pick(rank) }, rank);
    });
    cells.push(...ranks);
    const cleanup = node.cleanup && el("span", { class: `cleanup ${node.cleanup}` }, node.cleanup === "confirmed" ? "clean" : node.cleanup);
    return el("div", { class: "node" }, el("div", {}, el("strong", {}, node.host), cleanup), el("div", { class: "ranks" }, ranks));
  });
  cells[0].tabIndex = 0;

  function onkeydown(event) {
    const row = nodes[0].ranks.length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -row, ArrowDown: row, Home: -Infinity, End: Infinity }[event.key];
    if (!step) return;
    event.preventDefault();
    const next = cells[Math.max(0, Math.min(cells.length - 1, cells.indexOf(event.target) + step))];
    event.target.tabIndex = -1;
    next.tabIndex = 0;
    next.focus();
  }
  return el("div", { class: dense ? "nodes dense" : "nodes", role: "group", "aria-label": "Ranks; choose one to see its log", onkeydown }, cards);
}
