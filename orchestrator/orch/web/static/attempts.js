// A strip of the attempts, which shows training time against lost time.

import { el, faint } from "./dom.js";
import { now, span } from "./format.js";
import { isActive } from "./state.js";

const PHASES = {
  starting: "starting, until the first collective",
  training: "training",
  unseen: "running, with no collective seen",
  detecting: "stuck or failed, until that was detected",
  stopping: "stopping",
  waiting: "waiting to restart",
};
/** @typedef {keyof PHASES} Phase */

/** @param {Times} times  @param {number} end  @param {number} stalled  @returns {[Phase, number][]} */
function phases(times, end, stalled) {
  const [starting, detecting, stopping] = [times.first_collective ?? 0, times.detect ?? stalled, times.stop ?? 0];
  const running = (times.ended ?? end) - times.started - starting - detecting - stopping;
  return [
    ["starting", starting],
    [times.first_collective === null ? "unseen" : "training", Math.max(running, 0)],
    ["detecting", detecting],
    ["stopping", stopping],
    ["waiting", times.wait ?? 0],
  ];
}

/** @param {[Phase, number][]} parts  @param {Phase[]} kinds */
const total = (parts, ...kinds) =>
  parts.reduce((sum, [kind, seconds]) => sum + (kinds.includes(kind) ? seconds : 0), 0);

/** @template {HTMLElement} T  @param {T} node  @param {number} seconds */
function sized(node, seconds) {
  node.style.flexGrow = `${seconds * 1000}`;
  return node;
}

/** @param {Job} job  @param {(attempt: number) => void} pick  @returns {Child} */
export function drawAttempts(job, pick) {
  const end = job.ended ?? (isActive(job) ? now() : 0);
  const stalled = job.stalled_since ? end - job.stalled_since : 0;
  // While a restart is awaited, the attempt that has ended may be in the history already.
  const timed = new Map([
    [job.attempts, job.times],
    ...job.history.map((past) => /** @type {const} */ ([past.attempt, past.times])),
  ]);
  const attempts = [...timed]
    .flatMap(([number, times]) =>
      times ? [{ number, parts: phases(times, end, number === job.attempts ? stalled : 0) }] : [],
    )
    .sort((a, b) => a.number - b.number);
  const all = attempts.flatMap(({ parts }) => parts);
  const kinds = /** @type {Phase[]} */ (Object.keys(PHASES)).filter((kind) => total(all, kind) > 0);
  if (!kinds.length) return null;
  const strip = attempts.map(({ number, parts }) => {
    const bars = parts.map(([kind, seconds]) =>
      sized(el("span", { class: kind, title: `${span(seconds)} ${PHASES[kind]}` }), seconds),
    );
    const attributes = { id: `attempt-${number}`, "aria-label": `Show attempt ${number}`, onclick: () => pick(number) };
    return sized(el("button", attributes, el("strong", {}, number), bars), total(parts, ...kinds));
  });
  const [useful, lost] = [total(all, "training", "unseen"), total(all, "starting", "detecting", "stopping", "waiting")];
  const sum = `${span(useful)} ${kinds.includes("unseen") ? "running" : "training"}, ${span(lost)} lost`;
  const key = kinds.map((kind) => faint(el("span", { class: kind }), `${span(total(all, kind))} ${PHASES[kind]}`));
  return [el("div", { class: "strip" }, strip), el("div", { class: "row key" }, el("strong", {}, sum), key)];
}
