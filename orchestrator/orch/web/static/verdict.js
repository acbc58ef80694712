// The first thing on a job's page: how it is, or why it ended.

import { attached } from "./api.js";
import { el, faint } from "./dom.js";
import { when } from "./format.js";
import { condition, waitsFor } from "./state.js";

/** @type {Record<string, string>} */
const CALM = {
  starting: "Connecting to the nodes and preparing them",
  running: "Running, and no rank has failed",
  stopping: "Cleaning up",
  succeeded: "Every rank exited 0",
  unknown: "The coordinator died, so the result is unknown",
};

/** @param {Job} job  @returns {Child} */
function headline(job) {
  if (job.cause) return job.cause.message;
  if (job.state === "queued") return waitsFor(job);
  if (job.stalled_since && condition(job) === "stalled") return `Stalled: no progress since ${when(job.stalled_since)}`;
  return job.state === "running" && job.attempts > 1 ? `Running again, on attempt ${job.attempts}` : CALM[job.state];
}

/** A warning of a stall holds only while that stall lasts. The timeline keeps all of them. @param {Job} job */
function warnings(job) {
  const since = (condition(job) === "stalled" && job.stalled_since) || Infinity;
  const current = job.warnings.filter(
    ({ kind, time }) => !["stall", "deadlock", "resumed"].includes(kind) || time > since,
  );
  const notices = current.filter(({ kind }) => kind !== "resumed").slice(-3);
  const resumed = condition(job) === "running" && job.warnings.findLast(({ kind }) => kind === "resumed");
  return [
    notices.map(({ time, message }) => el("p", { class: "notice" }, `${when(time)} · ${message}`)),
    resumed && faint(`${when(resumed.time)} · ${resumed.message}`),
  ];
}

/** @param {Job} job */
function cleanup(job) {
  const unclean = job.nodes.filter((node) => node.cleanup && node.cleanup !== "confirmed");
  const doubts = unclean.slice(0, 20).map((node) => `${node.host} (${[node.cleanup, ...node.pids].join(" ")})`);
  if (unclean.length) return el("p", { class: "notice" }, `Clean-up was not confirmed on ${doubts.join(", ")}.`);
  return Boolean(job.started && job.ended) && faint("Clean-up was confirmed on every node.");
}

/** @param {Job} job  @returns {Child} */
export function drawVerdict(job) {
  const again = el("code", {}, `orch dashboard ${job.id}`);
  return [
    el("h2", {}, headline(job)),
    job.cause?.next_step && el("p", {}, el("strong", {}, "Next: "), job.cause.next_step),
    job.cause?.detail && el("pre", { tabindex: 0 }, job.cause.detail),
    job.history.slice(-5).map((past) => faint(`Attempt ${past.attempt}: ${past.cause.message}`)),
    warnings(job),
    job.kill && faint(`${job.kill.message}.`),
    cleanup(job),
    attached.exited && el("p", { id: "exited" }, "The command has exited. To open this job again, run ", again),
  ];
}
