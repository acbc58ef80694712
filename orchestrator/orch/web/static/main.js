// Routing by the address's fragment, the token's form and the theme.

import { choose, chosen } from "./address.js";
import { attached } from "./api.js";
import { byId, el, faint, fill } from "./dom.js";
import { showJob } from "./job.js";
import { showList } from "./list.js";
import { showNodes } from "./nodes.js";
import { setToken, token } from "./token.js";

const view = byId("view");
let showing = new AbortController();
let shownJob = "";

function route() {
  if ("token" in chosen()) {
    setToken(chosen().token);
    choose({ token: null }); // so that a copied address or a screenshot does not carry it
  }
  document.body.classList.toggle("attached", Boolean(attached.job));
  if (attached.job) choose({ job: attached.job });
  if (attached.job && shownJob === attached.job) return;
  const { job = "", page } = chosen();
  showing.abort();
  showing = new AbortController();
  shownJob = job;
  document.title = "orch";
  if (job) showJob(view, job, showing.signal);
  else (page === "nodes" ? showNodes : showList)(view, showing.signal);
  view.focus({ preventScroll: true });
}

function askForToken() {
  showing.abort();
  shownJob = "";
  const input = el("input", { type: "password", "aria-label": "Token", autocomplete: "off" });
  const form = el("form", { class: "row" }, input, el("button", {}, "Open"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    setToken(input.value.trim());
    route();
  });
  const refused =
    token() && el("p", { class: "notice", role: "alert" }, "That token is wrong, or is for another server.");
  const help = faint("Open the link that orch printed, or paste the output of `orch token --read`.");
  fill(view, el("section", {}, el("h1", {}, "A token is needed"), refused, help, form));
  input.focus();
}

/** @param {string} theme */
function applyTheme(theme) {
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = `Theme: ${theme}`;
  localStorage.setItem("theme", theme);
}

byId("theme").addEventListener("click", () => {
  const themes = ["auto", "dark", "light"];
  applyTheme(themes[(themes.indexOf(document.documentElement.dataset.theme ?? "") + 1) % themes.length]);
});
addEventListener("keydown", (event) => {
  const search = document.getElementById("search");
  if (event.key === "/" && search && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    search.focus();
  }
});
addEventListener("hashchange", route);
addEventListener("attached", route);
addEventListener("unauthorized", askForToken);
applyTheme(localStorage.getItem("theme") ?? "auto");
route();
