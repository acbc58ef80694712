// Building elements. Strings only ever become text nodes, so a log line or a job name cannot become markup.

export function el(tag, attributes = {}, ...children) {
  const svg = ["svg", "polyline", "polygon"].includes(tag);
  const node = svg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  return fill(node, children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

// Redraws only when `data` has changed, and gives the focus back, so that polling never disturbs a reader.
export function redraw(node, data, build) {
  const key = JSON.stringify(data);
  if (node.drawn === key) return;
  node.drawn = key;
  const focused = node.contains(document.activeElement) && document.activeElement.id;
  fill(node, build());
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

export const badge = (state, text = state) => el("span", { class: `badge ${state}` }, text);
export const heading = (title, ...extras) => el("div", { class: "row" }, el("h2", { class: "grow" }, title), extras);
export const faint = (text) => el("p", { class: "faint" }, text);
export const plural = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");
export const isActive = (job) => ["queued", "starting", "running", "stopping"].includes(job.state);

export function span(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 120) return `${whole} s`;
  if (whole < 7200) return `${Math.round(whole / 60)} min`;
  return whole < 172800 ? `${(whole / 3600).toFixed(1)} h` : `${(whole / 86400).toFixed(1)} days`;
}

export function took(job) {
  return job.started && job.state !== "unknown" ? span((job.ended ?? Date.now() / 1000) - job.started) : "";
}

export function fold(numbers) {
  const runs = [];
  for (const number of numbers) {
    if (runs.at(-1)?.[1] === number - 1) runs.at(-1)[1] = number;
    else runs.push([number, number]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}-${last}`)).join(",");
}

// Resolves to what was typed, or to null if the dialog was closed.
export function ask({ title, text, action, token }) {
  const part = (name) => document.getElementById(`ask${name}`);
  if (part("").open) return Promise.resolve(null);
  part("-title").textContent = title;
  part("-text").textContent = text;
  part("-yes").textContent = action;
  part("-field").hidden = !token;
  part("-token").value = part("").returnValue = "";
  part("").showModal();
  return new Promise((resolve) => {
    const done = () => resolve(part("").returnValue === "yes" ? part("-token").value.trim() : null);
    part("").addEventListener("close", done, { once: true });
  });
}
