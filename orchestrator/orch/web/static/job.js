// One job: the verdict first, then ranks, timeline, charts, logs and stacks.

import { call, events, get, poll } from "./api.js";
import { drawCharts } from "./charts.js";
import { ask, badge, clock, el, faint, fill, fold, heading, isActive, plural, redraw, took } from "./dom.js";
import { drawGrid, legend } from "./grid.js";
import { logPanel } from "./logs.js";

const CALM = {
  queued: "Waiting for free slots",
  starting: "Connecting to the nodes and preparing them",
  running: "Running, and no rank has failed",
  stopping: "Cleaning up",
  succeeded: "Every rank exited 0",
  unknown: "The coordinator died, so the result is unknown",
};

function verdict(job) {
  const unclean = job.nodes.filter((node) => node.cleanup && node.cleanup !== "confirmed");
  const doubts = unclean.slice(0, 20).map((node) => `${node.host} (${[node.cleanup, ...node.pids].join(" ")})`);
  return [
    el("h2", {}, job.cause?.message ?? CALM[job.state]),
    job.cause?.next_step && el("p", {}, el("strong", {}, "Next: "), job.cause.next_step),
    job.cause?.detail && el("pre", { tabindex: 0 }, job.cause.detail),
    job.history.slice(-5).map((past) => faint(`Attempt ${past.attempt}: ${past.cause.message}`)),
    job.warnings.slice(-3).map((warning) => el("p", { class: "notice" }, `${clock(warning.time)} · ${warning.message}`)),
    unclean.length > 0 && el("p", { class: "notice" }, `Clean-up was not confirmed on ${doubts.join(", ")}.`),
    job.ended && !unclean.length && faint("Clean-up was confirmed on every node."),
  ];
}

// Neighbouring events that differ only in their host become one row. After a failure, times count from it.
function timeline(all) {
  const rows = [];
  for (const event of all) {
    const last = rows.at(-1);
    if (event.host && last?.kind === event.kind && last.message === event.message) {
      last.hosts.push(event.host);
      last.time = event.time;
    } else rows.push({ ...event, hosts: event.host ? [event.host] : [] });
  }
  let trouble = null;
  const items = rows.map((row) => {
    if (row.kind === "starting") trouble = null;
    const when = trouble ? `+${(row.time - trouble).toFixed(2)} s` : clock(row.time);
    if (["failure", "cancel"].includes(row.kind)) trouble = row.time;
    const who = row.hosts.length > 4 ? plural(row.hosts.length, "node") : row.hosts.sort().join(", ");
    const said = ["failed", "cancelled"].includes(row.kind) ? "the job has ended" : row.message;
    return el("li", {}, el("time", {}, when), badge(row.kind), el("span", {}, who ? `${who}: ${said}` : said));
  });
  if (!items.length) return faint("Nothing has happened yet.");
  return el("ol", { class: "timeline" }, items.slice(-300));
}

function stackGroups({ live, groups }) {
  if (!groups.length) return faint("No rank is running, and no stacks were saved.");
  const blocks = groups.map((group, index) => {
    const who = `${group.ranks.length > 1 ? "Ranks" : "Rank"} ${fold(group.ranks)}`;
    const summary = el("summary", {}, el("strong", {}, who), group.where && ` at ${group.where}`, group.note && ` (${group.note})`);
    return el("details", { open: index < 3 }, summary, group.stack && el("pre", { tabindex: 0 }, group.stack));
  });
  return [faint(live ? `Taken at ${clock(Date.now() / 1000)}.` : "Saved just before the job was stopped."), blocks];
}

async function cancel(path, name) {
  const title = `Cancel ${name}?`;
  const text = "Its ranks get the stop signal, and KILL after the grace.";
  if ((await ask({ title, text, action: "Cancel job" })) === null) return;
  let token = sessionStorage.getItem("control") ?? undefined;
  for (;;) {
    try {
      await call(`${path}/cancel`, { method: "POST", token });
      if (token) sessionStorage.setItem("control", token);
      return;
    } catch (error) {
      const needed = [401, 403].includes(error.status);
      const why = needed ? "This needs the control token, which `orch token` prints." : error.message;
      const typed = await ask({ title, text: why, action: "Cancel job", token: needed });
      if (typed === null) return;
      if (needed) token = typed;
    }
  }
}

export function showJob(view, id, signal) {
  const path = `/jobs/${encodeURIComponent(id)}`;
  const heard = [];
  let job = null;
  const box = (kind) => el("div", { class: kind });
  const [title, key, grid, steps, charts, stacks] = ["row grow", "row", "scroll", "scroll", "charts", "stack"].map(box);
  const result = el("section", { id: "verdict", "aria-live": "polite" }, faint("Loading…"));
  const stop = el("button", { class: "danger", hidden: true, onclick: () => cancel(path, job.name) }, "Cancel job");
  const take = el("button", { hidden: true, onclick: takeStacks }, "Take stacks");
  const logs = logPanel(path, signal);
  const ranks = el("section", {}, heading("Ranks", key), grid);
  fill(
    view,
    el("div", { class: "row" }, el("a", { href: "#" }, "← Jobs"), title, stop),
    result,
    el("div", { class: "split" }, ranks, el("section", {}, heading("Timeline"), steps)),
    charts,
    logs.element,
    el("section", { id: "stacks" }, heading("Stacks", take), stacks),
  );
  fill(stacks, faint("Where each rank is now, with equal stacks grouped."));

  async function takeStacks() {
    fill(stacks, await get(`${path}/stacks`, signal).then(stackGroups, (error) => faint(error.message)));
  }

  function show(report) {
    if (job?.ended && !isActive(job)) return; // a slow poll must not undo the last word
    job = report;
    document.title = `${job.name} · ${job.state} · orch`;
    const facts = [job.id, `${plural(job.world_size, "rank")} on ${plural(job.nodes.length, "node")}`, took(job)];
    facts.push(job.attempts > 1 && `attempt ${job.attempts}`, job.exit_code !== null && `status ${job.exit_code}`);
    redraw(title, [job.state, facts], () => [el("h1", {}, job.name), badge(job.state), faint(facts.filter(Boolean).join(" · "))]);
    result.className = `verdict ${job.state}`;
    redraw(result, [job.state, job.cause, job.warnings, job.ended], () => verdict(job));
    redraw(key, job.nodes, () => legend(job));
    redraw(grid, job.nodes, () => drawGrid(job, logs.pick));
    stop.hidden = take.hidden = !isActive(job);
    logs.update(job);
    if (!isActive(job)) takeStacks();
  }

  const goesOn = () => !job || isActive(job) || job.state === "unknown";
  poll(signal, 1000, async () => goesOn() && (show(await get(path, signal)), true));
  poll(signal, 2000, async () => {
    if (charts.drawn && !goesOn()) return false;
    const samples = await get(`${path}/samples`, signal);
    charts.hidden = samples.length < 2;
    redraw(charts, samples, () => drawCharts(samples));
  });
  poll(signal, 1000, async () => {
    for await (const batch of events(`${path}/events?after=${heard.at(-1)?.id ?? 0}`, signal)) {
      const end = batch.find((event) => event.last);
      for (const event of batch) if (!event.last) heard.push(event.data);
      redraw(steps, heard.length, () => timeline(heard));
      if (batch.length) steps.scrollTop = steps.scrollHeight;
      if (end) return show(end.data), false;
    }
  });
}
