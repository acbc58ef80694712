// Searching the whole log on the server, and the list of hits.

import { explain } from "./api.js";
import { el, fill } from "./dom.js";
import { plural } from "./format.js";
import { drawSpans, who } from "./logview.js";

const BATCH = 100;
const TYPING = 300;

/**
 * @param {(query: Query, signal: AbortSignal) => Promise<Hits>} ask
 * @param {(place: string) => void} jump
 * @param {(text: string) => void} changed
 */
export function logSearch(ask, jump, changed) {
  const input = el("input", {
    type: "search",
    id: "search",
    placeholder: "Search  ( / )",
    "aria-label": "Search",
    maxlength: 1000,
  });
  const status = el("span", { class: "faint", id: "hit-count", role: "status" });
  const more = el("button", { hidden: true, onclick: () => goOn() }, "More hits");
  const list = el("ol", { id: "hits" });
  const results = el("div", { class: "stack", hidden: true }, el("div", { class: "row" }, status, more), list);
  let searching = new AbortController();
  /** @type {string | null} */
  let next = null;
  let typing = 0;

  /** @param {Hit} hit */
  function item(hit) {
    const button = el("button", {}, who(hit), drawSpans([{ text: hit.excerpt }], input.value));
    button.addEventListener("click", () => {
      list.querySelector("[aria-current]")?.removeAttribute("aria-current");
      button.setAttribute("aria-current", "true");
      list.scrollTop = button.offsetTop - list.clientHeight / 2;
      jump(hit.place);
    });
    return el("li", {}, button);
  }

  async function goOn() {
    const { signal } = searching;
    const enough = list.children.length + BATCH;
    more.hidden = true;
    try {
      while (next && list.children.length < enough) {
        const found = await ask({ text: input.value, start: next, limit: enough - list.children.length }, signal);
        if (signal.aborted) return;
        list.append(...found.hits.map(item));
        next = found.next;
        const part = next ? `the first ${Math.floor(found.share * 100)}% of the log` : "the whole log";
        status.textContent = `${plural(list.children.length, "hit")} in ${part}`;
      }
    } catch (error) {
      if (signal.aborted) return;
      status.textContent = `${plural(list.children.length, "hit")} before the search broke off. ${explain(error)}`;
    }
    more.hidden = !next;
  }

  function restart(pause = 0) {
    searching.abort();
    searching = new AbortController();
    clearTimeout(typing);
    fill(list);
    [next, results.hidden, more.hidden, status.textContent] = ["0.0", !input.value, true, "Searching…"];
    typing = window.setTimeout(() => {
      changed(input.value);
      if (input.value) goOn();
    }, pause);
  }

  input.addEventListener("input", () => restart(TYPING));
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    const hits = [...list.querySelectorAll("button")];
    const current = hits.findIndex((hit) => hit.hasAttribute("aria-current"));
    if (hits.length) hits.at((current + (event.shiftKey ? (current < 0 ? 0 : -1) : 1)) % hits.length)?.click();
    else restart(); // a running job may have written it since
  });
  return { input, results, restart };
}
