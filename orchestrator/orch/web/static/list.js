// The job list and its filters.

import { choose, chosen, jobLink, keepListLink } from "./address.js";
import { get } from "./api.js";
import { badge, box, el, faint, fill, redraw, table } from "./dom.js";
import { date, now, plural, when } from "./format.js";
import { poll } from "./poll.js";
import { condition, took, waitsFor } from "./state.js";

const PAGE = 50;
const STATES = ["running", "queued", "starting", "stopping", "failed", "succeeded", "cancelled", "unknown"];
const COLUMNS = [
  ["State"],
  ["Name", "name"],
  ["Id", "extra"],
  ["Ranks", "extra"],
  ["Hosts", "extra hosts"],
  ["Submitted", "extra"],
  ["Took"],
  ["Why", "extra long faint"],
];

/** @param {JobSummary} job  @returns {Child} */
function why(job) {
  if (job.state === "queued") return el("span", {}, waitsFor(job));
  if (job.stalled_since && condition(job) === "stalled") return `No progress since ${when(job.stalled_since)}`;
  return job.cause && el("span", { title: job.cause.message }, job.cause.message);
}

/** @param {JobSummary} job  @returns {Child[]} */
function row(job) {
  const command = job.command && el("code", { class: "faint", title: job.command }, job.command);
  const name = [el("a", { id: `job-${job.id}`, href: jobLink(job.id) }, job.name), command];
  const id = el("code", { class: "faint" }, job.id);
  return [badge(condition(job)), name, id, job.world_size, job.hosts, date(job.created), took(job), why(job)];
}

/** The start of a day in the reader's time zone. @param {string | undefined} day */
function midnight(day, daysLater = 0) {
  const start = new Date(`${day}T00:00`);
  return start.setDate(start.getDate() + daysLater) / 1000 || null;
}

/** @param {HTMLElement} view  @param {AbortSignal} signal */
export function showList(view, signal) {
  const options = [el("option", { value: "" }, "All states"), STATES.map((name) => el("option", {}, name))];
  const filters = {
    text: el("input", {
      type: "search",
      id: "search",
      placeholder: "Name, command or id",
      "aria-label": "Search jobs",
    }),
    state: el("select", { "aria-label": "State" }, options),
    from: el("input", { type: "date" }),
    to: el("input", { type: "date" }),
  };
  for (const [name, input] of Object.entries(filters)) {
    input.value = chosen()[name] ?? "";
    input.addEventListener("input", () => change({ [name]: input.value, offset: null }));
  }
  const offset = () => Math.max(Number.parseInt(chosen().offset, 10) || 0, 0);
  const newer = el("button", { onclick: () => change({ offset: Math.max(offset() - PAGE, 0) || null }) }, "Newer");
  const older = el("button", { onclick: () => change({ offset: offset() + PAGE }) }, "Older");
  const [total, jobs] = [el("span", { class: "faint grow" }), box("wide")];
  const dates = [el("label", {}, "From ", filters.from), el("label", {}, "To ", filters.to)];
  const controls = [filters.text, filters.state, dates, newer, older];
  fill(view, el("div", { class: "row" }, el("h1", {}, "Jobs"), total, controls), el("section", {}, jobs));

  /** @param {Query} changes */
  function change(changes) {
    choose(changes);
    refresh().catch(() => null); // the next poll reports it
  }

  async function refresh() {
    keepListLink();
    const asked = location.hash;
    const { text, state, from, to } = filters;
    const query = { text: text.value, state: state.value, since: midnight(from.value), until: midnight(to.value, 1) };
    /** @type {JobPage} */
    const page = await get("/jobs", signal, { ...query, offset: offset(), limit: PAGE });
    if (asked !== location.hash) return true;
    total.textContent = plural(page.total, "job");
    newer.disabled = offset() === 0;
    older.disabled = page.next === null;
    const none = Object.values(query).some(Boolean)
      ? "No job matches."
      : "No jobs here. Start one with `orch submit hostfile job.yaml --detach`.";
    redraw(jobs, [page, none, Math.floor(now() / 5)], () =>
      page.jobs.length ? table(COLUMNS, page.jobs.map(row)) : faint(none),
    );
    return true;
  }
  poll(signal, 1500, refresh);
}
