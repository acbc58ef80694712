// Nodes and their ranks, coloured by state. The whole grid is one tab stop; arrow keys move within it.

import { badge, el } from "./dom.js";
import { fold, nameRanks } from "./format.js";

const DENSE = 64;
const NOTABLE = ["failed", "lost", "lagging"];
const MOST_NAMED = 12;

/** @param {Job} job  @returns {(Omit<JobNode, "states"> & {states: string[]})[]} */
function withLag(job) {
  const lagging = new Set(job.lagging);
  return job.nodes.map((node) => ({
    ...node,
    states: node.states.map((state, index) =>
      state === "running" && lagging.has(node.ranks[index]) ? "lagging" : state,
    ),
  }));
}

/** @param {Job} job */
export function drawLegend(job) {
  const byState = Map.groupBy(
    withLag(job).flatMap((node) => node.states),
    (state) => state,
  );
  return [...byState].map(([state, all]) => badge(state, `${all.length.toLocaleString("en")} ${state}`));
}

/** @param {ReturnType<withLag>} nodes */
function whoLags(nodes) {
  const named = nodes.flatMap((node) => {
    const ranks = node.ranks.filter((_, index) => node.states[index] === "lagging");
    return ranks.length ? [`${nameRanks(ranks).toLowerCase()} on ${node.host}`] : [];
  });
  const more = named.length > MOST_NAMED ? `, and ranks on ${named.length - MOST_NAMED} more nodes` : "";
  const text = `The others are waiting for ${named.slice(0, MOST_NAMED).join(", ")}${more}.`;
  return named.length > 0 && el("p", { class: "notice", id: "lagging" }, text);
}

/** @param {HTMLElement[]} cells  @param {number} row  @param {KeyboardEvent} event */
function moveFocus(cells, row, event) {
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -row, ArrowDown: row, Home: -Infinity, End: Infinity }[
    event.key
  ];
  if (!step) return;
  event.preventDefault();
  const from = cells.indexOf(/** @type {HTMLElement} */ (event.target));
  const next = cells[Math.max(0, Math.min(cells.length - 1, from + step))];
  for (const cell of cells) cell.tabIndex = cell === next ? 0 : -1;
  next.focus();
}

/** @param {Job} job  @param {(rank: number) => void} pick  @returns {Child} */
export function drawGrid(job, pick) {
  const dense = job.world_size > DENSE;
  const nodes = withLag(job);
  const notable = (/** @type {{states: string[]}} */ node) =>
    Number(node.states.some((state) => NOTABLE.includes(state)));
  if (dense) nodes.sort((a, b) => notable(b) - notable(a)); // among hundreds of nodes, the ones to look at come first
  /** @type {HTMLElement[]} */
  const cells = [];
  const cards = nodes.map((node) => {
    const ranks = node.ranks.map((rank, index) => {
      const label = `Rank ${rank}${node.host && ` on ${node.host}`}: ${node.states[index]}`;
      const attributes = { id: `rank-${rank}`, class: `rank ${node.states[index]}`, title: label, "aria-label": label };
      return el("button", { ...attributes, tabindex: cells.length || index ? -1 : 0, onclick: () => pick(rank) }, rank);
    });
    cells.push(...ranks);
    const clean = node.cleanup === "confirmed" ? "clean" : node.cleanup;
    const title = [
      node.host ? el("strong", {}, node.host) : el("span", { class: "faint" }, "any node"),
      dense && el("span", { class: "faint" }, fold(node.ranks)),
      node.host && clean && el("span", { class: `cleanup ${node.cleanup}` }, clean),
    ];
    return el("div", { class: "node" }, el("div", { class: "host" }, title), el("div", { class: "ranks" }, ranks));
  });
  const attributes = {
    class: dense ? "nodes dense" : "nodes",
    role: "group",
    "aria-label": "Ranks; choose one to see its log",
  };
  const grid = el("div", attributes, cards);
  grid.addEventListener("keydown", (event) => moveFocus(cells, nodes[0].ranks.length, event));
  return [whoLags(nodes), grid];
}
