// One small chart for each measure that the job has.

import { clock, el } from "./dom.js";

const bytes = (amount) => (amount < 1e9 ? `${Math.round(amount / 1e6)} MB` : `${(amount / 1e9).toFixed(1)} GB`);
const MEASURES = [
  ["cpu", "CPU", (cores) => `${cores.toFixed(1)} cores`],
  ["memory", "Memory", bytes],
  ["collectives", "Collectives", (rate) => `${rate.toFixed(rate < 10 ? 1 : 0)} /s`],
  ["gpu", "GPU use", (share) => `${Math.round(share)} %`],
  ["gpu_memory", "GPU memory", bytes],
];

function chart(samples, [key, title, format]) {
  const [first, last] = [samples[0], samples.at(-1)];
  const peak = Math.max(...samples.map((sample) => sample[key]));
  const point = (sample) => `${(100 * (sample.time - first.time)) / (last.time - first.time)},${100 - (100 * sample[key]) / (peak || 1)}`;
  const points = samples.map(point).join(" ");
  const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `${title}, peak ${format(peak)}` };
  return el(
    "section",
    {},
    el("div", { class: "row" }, el("h2", { class: "grow" }, title), el("strong", {}, format(last[key]))),
    el("svg", frame, el("polygon", { points: `0,100 ${points} 100,100` }), el("polyline", { points })),
    el("div", { class: "row axis faint" }, [clock(first.time), `peak ${format(peak)}`, clock(last.time)].map((text) => el("span", {}, text))),
  );
}

export function drawCharts(samples) {
  return MEASURES.map((measure) => {
    const known = samples.filter((sample) => sample[measure[0]] != null);
    return known.length > 1 && chart(known, measure);
  });
}
