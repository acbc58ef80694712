// One job: the verdict first, then attempts, ranks, timeline, charts, logs and stacks.

import { choose, chosen, listLink } from "./address.js";
import { attached, events, get, letExit, Refusal } from "./api.js";
import { drawAttempts } from "./attempts.js";
import { cancel } from "./cancel.js";
import { drawCharts } from "./charts.js";
import { badge, box, el, faint, fill, heading, redraw } from "./dom.js";
import { date, plural } from "./format.js";
import { drawGrid, drawLegend } from "./grid.js";
import { logPanel } from "./logs.js";
import { poll } from "./poll.js";
import { stacksPanel } from "./stacks.js";
import { condition, isActive, isOver, took } from "./state.js";
import { drawTimeline } from "./timeline.js";
import { drawVerdict } from "./verdict.js";

/** @param {Job} job */
function facts(job) {
  const size = `${plural(job.world_size, "rank")} on ${plural(job.nodes.length, "node")}`;
  const ending = [job.attempts > 1 && `attempt ${job.attempts}`, job.exit_code !== null && `status ${job.exit_code}`];
  return [job.id, date(job.created), size, took(job), ...ending].filter(Boolean).join(" · ");
}

/** The one that the reader chose, or else the latest. @param {Job} job */
function shownAttempt(job) {
  const wanted = Number.parseInt(chosen().attempt, 10);
  return wanted >= 1 && wanted <= job.attempts ? wanted : Math.max(job.attempts, 1);
}

/** @param {HTMLElement} view  @param {string} id  @param {AbortSignal} signal */
export function showJob(view, id, signal) {
  const path = `/jobs/${encodeURIComponent(id)}`;
  /** @type {JobEvent[]} */
  const heard = [];
  /** @type {Job} */
  let job;
  const [title, key, grid, steps, charts] = ["row grow", "row", "scroll stack", "scroll", "charts"].map(box);
  const command = el("code", { id: "command", class: "faint" });
  const result = el("section", { id: "verdict", "aria-live": "polite" });
  const attempts = el("section", { id: "attempts" });
  const stop = el("button", { class: "danger", onclick: () => cancel(path, job.name) }, "Cancel job");
  const back = el("a", { href: listLink(), class: "away" }, "← Jobs");
  const logs = logPanel(path, signal, pickAttempt);
  const stacks = stacksPanel(path, signal);
  const middle = [el("section", {}, heading("Ranks", key), grid), el("section", {}, heading("Timeline"), steps)];
  const top = el("div", { class: "row" }, back, title, stop);
  const page = [
    top,
    command,
    result,
    attempts,
    el("div", { class: "split" }, middle),
    charts,
    logs.element,
    stacks.element,
  ];
  fill(view, faint("Loading…"));

  /** @param {number | null} attempt */
  function pickAttempt(attempt) {
    choose({ attempt });
    show();
  }

  function show() {
    const state = condition(job);
    document.title = `${job.name} · ${state} · orch`;
    redraw(title, [state, facts(job)], () => [el("h1", {}, job.name), badge(state), faint(facts(job))]);
    redraw(command, job.command, () => job.command);
    result.className = `verdict ${state}`;
    const said = [state, job.cause, job.warnings, job.queue, job.attempts, job.ended, attached.exited];
    redraw(result, said, () => drawVerdict(job));
    redraw(attempts, [job.times, job.attempts, took(job)], () => drawAttempts(job, pickAttempt));
    redraw(key, [job.nodes, job.lagging], () => drawLegend(job));
    redraw(grid, [job.nodes, job.lagging], () => drawGrid(job, logs.pick));
    stop.hidden = !isActive(job);
    if (!top.isConnected) fill(view, page);
    logs.update(job, shownAttempt(job));
    return stacks.update(job, shownAttempt(job));
  }

  async function refreshTimeline() {
    const atEnd = steps.scrollTop + steps.clientHeight > steps.scrollHeight - 30;
    heard.push(...(await events(path, signal, heard.at(-1)?.id ?? 0)));
    redraw(steps, heard.length, () => drawTimeline(heard));
    if (atEnd) steps.scrollTop = steps.scrollHeight;
  }

  async function refreshCharts() {
    // The command that runs the job may be suspended, which says nothing about the server.
    const samples = await get(`${path}/samples`, signal).catch(() => null);
    charting = null;
    if (samples) redraw(charts, samples, () => drawCharts(samples));
  }

  /** @type {Promise<void> | null} */
  let charting = null;
  poll(signal, 1000, async () => {
    const before = job && shownAttempt(job);
    try {
      job = await get(path, signal);
    } catch (error) {
      if (!(error instanceof Refusal && [404, 409].includes(error.status))) throw error;
      const why = error.status === 404 ? "The id may be mistyped, or the job may have been pruned." : error.message;
      fill(view, back, el("section", {}, el("h1", {}, `There is no job ${id} to show`), faint(why)));
      return false;
    }
    if (before && before !== shownAttempt(job) && logs.isBeingRead()) choose({ attempt: before });
    const shown = show();
    charting ??= refreshCharts();
    await refreshTimeline();
    if (!isOver(job)) return true;
    if (attached.job) {
      await Promise.all([shown, logs.caughtUp(), charting]);
      await letExit();
      show();
    }
    return false;
  });
}
