// Routing by the URL's fragment, the token and the theme.

import { setToken } from "./api.js";
import { el, faint, fill } from "./dom.js";
import { showJob } from "./job.js";
import { showList } from "./list.js";

const view = document.getElementById("view");
let showing = new AbortController();

function route() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  if (fragment.has("token")) {
    setToken(fragment.get("token"));
    fragment.delete("token");
    history.replaceState(null, "", `#${fragment}`); // so that a copied address or a screenshot does not carry it
  }
  showing.abort();
  showing = new AbortController();
  document.title = "orch";
  if (fragment.has("job")) showJob(view, fragment.get("job"), showing.signal);
  else showList(view, showing.signal);
  view.focus({ preventScroll: true });
}

function askForToken() {
  showing.abort();
  const input = el("input", { type: "password", "aria-label": "Token", autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    setToken(input.value.trim());
    route();
  };
  const help = faint("Open the link that orch printed, or paste the output of `orch token --read`.");
  const form = el("form", { class: "row", onsubmit }, input, el("button", {}, "Open"));
  fill(view, el("section", {}, el("h1", {}, "A token is needed"), help, form));
  input.focus();
}

function applyTheme(theme) {
  document.documentElement.dataset.theme = theme;
  document.getElementById("theme").textContent = `Theme: ${theme}`;
  localStorage.setItem("theme", theme);
}

document.getElementById("theme").addEventListener("click", () => {
  applyTheme({ auto: "dark", dark: "light" }[document.documentElement.dataset.theme] ?? "auto");
});
addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target.tagName !== "INPUT" && document.getElementById("search")) {
    event.preventDefault();
    document.getElementById("search").focus();
  }
});
addEventListener("hashchange", route);
addEventListener("unauthorized", askForToken);
applyTheme(localStorage.getItem("theme") ?? "auto");
route();
