// Cancelling a job, which takes a confirmation and the control token.

import { call, explain, Refusal } from "./api.js";
import { byId } from "./dom.js";

/**
 * Resolves to the token that was typed, if one was asked for, or to null if the dialog was closed.
 * @param {string} title  @param {string} text  @param {boolean} needsToken  @returns {Promise<string | null>}
 */
function ask(title, text, needsToken) {
  const dialog = /** @type {HTMLDialogElement} */ (byId("ask"));
  const input = /** @type {HTMLInputElement} */ (byId("ask-token"));
  if (dialog.open) return Promise.resolve(null);
  byId("ask-title").textContent = title;
  byId("ask-text").textContent = text;
  byId("ask-field").hidden = !needsToken;
  input.value = dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes" ? input.value.trim() : null), {
      once: true,
    });
  });
}

/** @param {string} path  @param {string} name */
export async function cancel(path, name) {
  const title = `Cancel ${name}?`;
  if ((await ask(title, "Its ranks get the stop signal, and KILL after the grace.", false)) === null) return;
  let secret = sessionStorage.getItem("control") ?? undefined;
  for (;;) {
    try {
      await call(`${path}/cancel`, { method: "POST", secret });
      if (secret) sessionStorage.setItem("control", secret);
      return;
    } catch (error) {
      const needed = error instanceof Refusal && [401, 403].includes(error.status);
      const refused = needed && secret !== undefined ? "That token was refused. " : "";
      const why = needed ? `${refused}This needs the control token, which \`orch token\` prints.` : explain(error);
      const typed = await ask(title, why, needed);
      if (typed === null) return;
      if (needed) secret = typed;
    }
  }
}
