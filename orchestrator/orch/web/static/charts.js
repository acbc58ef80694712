// One small chart for each measure that the job has.

import { el, svg } from "./dom.js";
import { when } from "./format.js";

const GAP = 4; // times the usual spacing, after which the line is broken

/** @param {number} amount */
const bytes = (amount) => (amount < 1e9 ? `${Math.round(amount / 1e6)} MB` : `${(amount / 1e9).toFixed(1)} GB`);

/** @type {[keyof Sample, string, (value: number) => string][]} */
const MEASURES = [
  ["cpu", "CPU", (cores) => `${cores.toFixed(1)} cores`],
  ["memory", "Memory", bytes],
  ["collectives", "Collectives", (rate) => `${rate.toFixed(rate < 10 ? 1 : 0)} /s`],
  ["gpu", "GPU use", (share) => `${Math.round(share)} %`],
  ["gpu_memory", "GPU memory", bytes],
];

/** @typedef {{time: number, value: number}} Point */

/** Nothing was measured while the server was away, or between attempts. @param {Point[]} points */
function stretches(points) {
  const steps = points.slice(1).map((point, index) => point.time - points[index].time);
  const usual = steps.toSorted((a, b) => a - b)[(steps.length - 1) >> 1];
  const found = [[points[0]]];
  for (const [index, step] of steps.entries()) {
    if (step > GAP * usual) found.push([]);
    found[found.length - 1].push(points[index + 1]);
  }
  return found;
}

/** @param {Point[]} points  @param {string} title  @param {(value: number) => string} format */
function chart(points, title, format) {
  const [first, last] = [points[0], points[points.length - 1]];
  const peak = Math.max(...points.map(({ value }) => value));
  const x = (/** @type {Point} */ point) => (100 * (point.time - first.time)) / (last.time - first.time);
  const shapes = stretches(points).map((stretch) => {
    const line = stretch.map((point) => `${x(point)},${100 - (100 * point.value) / (peak || 1)}`).join(" ");
    const area = `${x(stretch[0])},100 ${line} ${x(stretch[stretch.length - 1])},100`;
    return [svg("polygon", { points: area }), svg("polyline", { points: line })];
  });
  const frame = {
    viewBox: "0 0 100 100",
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": `${title}, peak ${format(peak)}`,
  };
  const axis = [when(first.time), `peak ${format(peak)}`, when(last.time)].map((text) => el("span", {}, text));
  return el(
    "section",
    {},
    el("div", { class: "row" }, el("h2", { class: "grow" }, title), el("strong", {}, format(last.value))),
    svg("svg", frame, shapes),
    el("div", { class: "row axis faint" }, axis),
  );
}

/** @param {Sample[]} samples */
export function drawCharts(samples) {
  return MEASURES.map(([key, title, format]) => {
    const points = samples.flatMap((sample) =>
      sample[key] === undefined ? [] : [{ time: sample.time, value: sample[key] }],
    );
    return points.length > 1 && chart(points, title, format);
  });
}
