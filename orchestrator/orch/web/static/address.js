// What the reader has chosen stands in the address's fragment, so that Back, a reload and a copied link keep it.

import { encode } from "./api.js";

export const chosen = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** Without a new entry in the history. An empty value is left out. @param {Query} changes */
export const choose = (changes) => history.replaceState(null, "", `#${encode({ ...chosen(), ...changes })}`);

/** @param {string} id */
export const jobLink = (id) => `#${encode({ job: id })}`;

export const keepListLink = () => sessionStorage.setItem("list", location.hash);
export const listLink = () => sessionStorage.getItem("list") || "#";
