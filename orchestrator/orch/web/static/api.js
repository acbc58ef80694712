// Calls to the coordinator. The token travels only in a header, and no call holds a connection open: a browser has six
// for all of its tabs.

import { remember, token } from "./token.js";

const LIMIT = 30_000;
const PAGE = Math.random().toString(36).slice(2);

/** What is known of a coordinator that is an `orch submit`, and so ends with its job. */
export const attached = { job: "", exited: false };

export class Refusal extends Error {
  /** @param {number} status  @param {string} detail */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** @param {Query} query */
export const encode = (query) =>
  new URLSearchParams(
    Object.entries(query).flatMap(([name, value]) => (value || value === 0 ? [[name, `${value}`]] : [])),
  );

/**
 * @param {string} path
 * @param {{query?: Query, signal?: AbortSignal, method?: string, secret?: string, headers?: object}} options
 */
export async function call(path, { query = {}, signal, method = "GET", secret = token(), headers = {} } = {}) {
  if (attached.exited)
    throw new Refusal(410, `The command has exited. Run \`orch dashboard ${attached.job}\` for more.`);
  const response = await fetch(`api/v1${path}?${encode(query)}`, {
    method,
    headers: { Authorization: `Bearer ${secret.replace(/[^ -~]/g, "?")}`, "X-Orch-Page": PAGE, ...headers },
    signal: AbortSignal.any([AbortSignal.timeout(LIMIT), ...(signal ? [signal] : [])]),
  });
  remember(secret, response.headers.get("X-Orch-Role"));
  const job = response.headers.get("X-Orch-Job");
  if (job && job !== attached.job) {
    attached.job = job;
    dispatchEvent(new Event("attached"));
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Refusal(response.status, problem.detail ?? `The coordinator answered with status ${response.status}.`);
}

/** @param {string} path  @param {AbortSignal} signal  @param {Query} query */
export const get = async (path, signal, query = {}) => (await call(path, { signal, query })).json();

/** @param {string} path  @param {AbortSignal} signal  @param {number} after  @returns {Promise<JobEvent[]>} */
export async function events(path, signal, after) {
  const text = await (await call(`${path}/events`, { signal, query: { after, follow: "false" } })).text();
  return [...text.matchAll(/^id: \d+\ndata: (.*)$/gm)].map(([, data]) => JSON.parse(data));
}

/** Tells an `orch submit` that this page has the whole result, so that it need not wait to exit. */
export async function letExit() {
  if (!attached.job) return;
  const told = call("/nodes", { headers: { "X-Orch-Done": "1" } });
  attached.exited = true;
  await told.catch(() => null);
}

/** @param {unknown} error */
export const explain = (error) => (error instanceof Refusal ? error.message : "No answer from the coordinator.");
