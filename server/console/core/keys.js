// The keys that work on every page, outside fields and dialogs.

function onKey(event) {
  const typing = event.target.closest("input:not([type=checkbox]), textarea, select, dialog");
  if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
  const step = { j: 1, k: -1 }[event.key];
  if (step) {
    const stops = [...document.querySelectorAll("main [data-stop]")];
    const here = event.target.closest("article, tr, .entry")?.querySelector("[data-stop]");
    stops[Math.max(0, stops.indexOf(here) + step)]?.focus();
  } else if (event.key === "/") document.querySelector("main [type=search]")?.focus();
  else if (/^\d$/.test(event.key)) document.querySelector(`[aria-keyshortcuts="${event.key}"]`)?.click();
  else return;
  event.preventDefault();
}

export const listenForKeys = () => addEventListener("keydown", onKey);
