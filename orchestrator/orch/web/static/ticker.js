// A worker whose timers keep their pace in a hidden tab, where the page's own may ring only once a minute.

addEventListener("message", ({ data }) => setTimeout(() => postMessage(data.id), data.milliseconds));
