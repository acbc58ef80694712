// Calls to the coordinator. The token stays in this tab and travels only in a header.

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const setToken = (token) => sessionStorage.setItem("token", token);

export async function call(path, { token = sessionStorage.getItem("token") ?? "", ...options } = {}) {
  const headers = { Authorization: `Bearer ${token.replace(/[^ -~]/g, "?")}` };
  const response = await fetch(`api/v1${path}`, { ...options, headers });
  if (!response.ok) throw new Refusal(response.status, (await response.json().catch(() => ({}))).detail);
  return response;
}

export const get = async (path, signal) => (await call(path, { signal })).json();

// Runs `work` again and again until the view closes or it returns false. A failure is shown and tried again.
export async function poll(signal, milliseconds, work) {
  const offline = document.getElementById("offline");
  while (!signal.aborted) {
    try {
      const again = document.hidden && milliseconds < 1000 ? true : await work();
      offline.textContent = "";
      if (again === false) return;
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 401) return void dispatchEvent(new Event("unauthorized"));
      offline.textContent = error instanceof Refusal ? error.message : "No answer from the coordinator. This is its last word.";
    }
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
  }
}

// EventSource cannot send a header, so server-sent events are read by hand.
export async function* events(path, signal) {
  const reader = (await call(path, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const blocks = (buffer + chunk.value).split("\n\n");
    buffer = blocks.pop();
    const withData = blocks.filter((block) => block.includes("data: "));
    yield withData.map((block) => ({
      last: block.startsWith("event: end"),
      data: JSON.parse(block.slice(block.indexOf("data: ") + 6)),
    }));
  }
}
