// The job list, and the nodes that the server knows.

import { get, poll } from "./api.js";
import { badge, el, faint, fill, heading, plural, redraw, span, took } from "./dom.js";

const PAGE = 50;
const STATES = ["running", "queued", "failed", "succeeded", "cancelled", "unknown"];

function table(columns, rows) {
  const head = el("thead", {}, el("tr", {}, columns.map((name) => el("th", { scope: "col" }, name))));
  return el("table", {}, head, el("tbody", {}, rows));
}

function jobRow(job) {
  const cell = (text, attributes = {}) => el("td", attributes, text);
  return el(
    "tr",
    {},
    cell(el("a", { id: `job-${job.id}`, href: `#job=${job.id}` }, job.name), { class: "name" }),
    cell(badge(job.state)),
    cell(el("code", { class: "faint" }, job.id)),
    cell(job.world_size),
    cell(job.hosts, { class: "name" }),
    cell(`${span(Date.now() / 1000 - job.created)} ago`),
    cell(took(job)),
    cell(job.cause?.message, { class: "long faint", title: job.cause?.message }),
  );
}

function nodeRow(node) {
  const used = node.slots ? `${node.used} of ${node.slots}` : node.used;
  const cells = [node.host, badge(node.health), used].map((content) => el("td", {}, content));
  return el("tr", {}, cells, el("td", { class: "long faint" }, node.reason));
}

export function showList(view, signal) {
  let offset = 0;
  const turn = (by) => () => {
    offset = by ? offset + by : 0;
    refresh();
  };
  const options = [el("option", { value: "" }, "All states"), STATES.map((name) => el("option", {}, name))];
  const state = el("select", { "aria-label": "State", onchange: turn(0) }, options);
  const [newer, older] = [el("button", { onclick: turn(-PAGE) }, "Newer"), el("button", { onclick: turn(PAGE) }, "Older")];
  const [total, jobs, nodes] = [el("span", { class: "faint grow" }), el("div", { class: "wide" }), el("div", { class: "scroll" })];
  const nodeCard = el("section", { hidden: true }, heading("Nodes"), nodes);
  fill(view, el("div", { class: "row" }, el("h1", {}, "Jobs"), total, state, newer, older), el("section", {}, jobs), nodeCard);

  async function refresh() {
    const filter = state.value && `&state=${state.value}`;
    const [page, pool] = await Promise.all([get(`/jobs?offset=${offset}&limit=${PAGE}${filter}`, signal), get("/nodes", signal)]);
    total.textContent = plural(page.total, "job");
    newer.disabled = offset === 0;
    older.disabled = page.next === null;
    redraw(jobs, [page, Math.floor(Date.now() / 5000)], () =>
      page.jobs.length
        ? table(["Name", "State", "Id", "Ranks", "Hosts", "Submitted", "Took", "Cause"], page.jobs.map(jobRow))
        : faint("No jobs here. Start one with `orch submit hostfile job.yaml --detach`."),
    );
    nodeCard.hidden = !pool.nodes.length;
    redraw(nodes, pool, () => table(["Host", "Health", "Slots in use", "Reason"], pool.nodes.map(nodeRow)));
  }
  poll(signal, 1500, refresh);
}
