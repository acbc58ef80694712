// The log panel. It keeps a bounded tail, so it can stay open all night.

import { call, poll } from "./api.js";
import { el, fill, heading, isActive, plural, redraw } from "./dom.js";

const TAIL = 500_000;
const KEPT = 20_000;
const SHOWN = 1000;
const WIDTH = 4000;

// What a terminal would show: no colour codes, and only the last state of a progress bar.
const tidy = (line) => line.slice(-4 * WIDTH).replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "").replace(/\r+$/, "").split("\r").at(-1).slice(0, WIDTH);

function drawLine(line, wanted) {
  const who = line.match(/^\[rank \d+ \S+\] /)?.[0] ?? "";
  const text = line.slice(who.length);
  const at = wanted ? text.toLowerCase().indexOf(wanted) : -1;
  const end = at + wanted.length;
  const parts = at < 0 ? text || " " : [text.slice(0, at), el("mark", {}, text.slice(at, end)), text.slice(end)];
  return el("div", {}, who && el("span", { class: "who" }, who), parts);
}

export function logPanel(path, signal) {
  let job = null;
  let reading = null;
  const rank = el("input", { type: "number", min: 0, placeholder: "all", id: "log-rank", oninput: restart });
  const attempt = el("select", { "aria-label": "Attempt", hidden: true, onchange: restart });
  const search = el("input", { type: "search", id: "search", placeholder: "Search  ( / )", "aria-label": "Search", oninput: () => draw(true) });
  const tally = el("span", { class: "faint" });
  const log = el("pre", { id: "log", tabindex: 0, "aria-label": "Log" });
  let lines = [];
  let stale = false;

  // While somebody has scrolled up or selected text, the lines stay where they are.
  function draw(force) {
    const reader = log.scrollTop + log.clientHeight < log.scrollHeight - 30 || (log.contains(getSelection().anchorNode) && !getSelection().isCollapsed);
    stale = reader && !force;
    if (stale) return void (tally.textContent = "paused; scroll to the end for more");
    const wanted = search.value.toLowerCase();
    const all = lines.at(-1) ? lines : lines.slice(0, -1);
    const found = wanted ? all.filter((line) => line.toLowerCase().includes(wanted)) : all;
    tally.textContent = wanted ? `${found.length} of the last ${plural(all.length, "line")}` : "";
    fill(log, found.length ? found.slice(-SHOWN).map((line) => drawLine(tidy(line), wanted)) : wanted ? "No line matches." : "No output yet.");
    log.scrollTop = log.scrollHeight;
  }

  function restart() {
    reading?.abort();
    reading = new AbortController();
    const either = AbortSignal.any([signal, reading.signal]);
    const query = new URLSearchParams({ tail: TAIL, limit: 2 * TAIL, attempt: attempt.value || 1 });
    if (rank.value && rank.checkValidity()) query.set("rank", rank.value);
    lines = [""];
    draw(true);
    poll(either, 700, async () => {
      const over = !isActive(job);
      const response = await call(`${path}/logs?${query}`, { signal: either });
      const text = await response.text();
      query.set("offset", response.headers.get("X-Next-Offset"));
      if (text.length > 1.5 * TAIL) query.set("tail", TAIL); // a flood: skip to its end
      else query.delete("tail");
      if (text) {
        const unfinished = lines.pop().slice(-4 * WIDTH);
        lines = lines.concat((unfinished + text).split("\n")).slice(-KEPT);
        draw();
      }
      return Boolean(text) || !over;
    });
  }

  log.addEventListener("scroll", () => stale && draw());
  return {
    element: el("section", {}, heading("Logs", tally, attempt, el("label", {}, "Rank ", rank), search), log),
    pick(number) {
      rank.value = number;
      restart();
      log.scrollIntoView({ block: "nearest" });
    },
    update(report) {
      const before = job;
      job = report;
      rank.max = job.world_size - 1;
      attempt.hidden = job.attempts < 2;
      const options = () => Array.from({ length: job.attempts }, (_, i) => el("option", { value: i + 1, selected: i + 1 === job.attempts }, `Attempt ${i + 1}`));
      redraw(attempt, job.attempts, options);
      if (before?.attempts !== job.attempts || (before.state === "unknown" && isActive(job))) restart();
    },
  };
}
