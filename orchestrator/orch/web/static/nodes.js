// The nodes that the server knows: their health, and the jobs on them.

import { jobLink } from "./address.js";
import { get } from "./api.js";
import { badge, box, el, faint, fill, redraw, table } from "./dom.js";
import { poll } from "./poll.js";

const COLUMNS = [["Health"], ["Host"], ["Slots in use", "extra"], ["Jobs", "wraps"], ["Why", "wraps faint"]];

/** @param {NodeUse} node  @param {Map<string, string>} names  @returns {Child[]} */
function row(node, names) {
  const jobs = node.jobs.map((id, index) => [index > 0 && ", ", el("a", { href: jobLink(id) }, names.get(id) ?? id)]);
  const fix = node.health === "bad" ? " (`orch check` lifts the mark once the node passes)" : "";
  const why = node.reason ? node.reason + fix : node.health === "idle" && "Not contacted while it has no job";
  return [badge(node.health), node.host, node.slots ? `${node.used} of ${node.slots}` : node.used, jobs, why];
}

/** @param {HTMLElement} view  @param {AbortSignal} signal */
export function showNodes(view, signal) {
  /** @type {Map<string, string>} */
  const names = new Map();
  const list = box("wide");
  fill(view, el("h1", {}, "Nodes"), el("section", {}, list));
  document.title = "Nodes · orch";
  poll(signal, 1500, async () => {
    /** @type {{nodes: NodeUse[]}} */
    const { nodes } = await get("/nodes", signal);
    for (const id of new Set(nodes.flatMap((node) => node.jobs))) {
      if (!names.has(id)) names.set(id, (await get("/jobs", signal, { text: id })).jobs.at(-1)?.name ?? id);
    }
    const rows = () => nodes.map((node) => row(node, names));
    redraw(list, nodes, () =>
      nodes.length ? table(COLUMNS, rows()) : faint("The server has no pool, and no job runs on it."),
    );
    return true;
  });
}
