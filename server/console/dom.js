// Building pages. Every string becomes a text node; nothing here or elsewhere parses markup.

/** h("a.button", {href}, "text"): an element with classes, attributes, listeners and children. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(children[0]?.constructor === Object ? children.shift() : {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((entry) => element.style.setProperty(...entry));
    else if (value || value === 0) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

const drawn = new WeakMap();

/** Show `items` in `parent`, redrawing only those that changed, so that focus, selection and typed text stay. */
export function sync(parent, items, keyOf, draw) {
  const before = drawn.get(parent) ?? new Map();
  const after = new Map();
  const focused = [...before].find(([, { node }]) => node.contains(document.activeElement))?.[0];
  for (const item of items) {
    const [key, version] = [keyOf(item), JSON.stringify(item)];
    const old = before.get(key);
    const node = old?.version === version ? old.node : draw(item);
    if (old?.node.open) node.open = true;
    after.set(key, { version, node });
  }
  const nodes = new Set([...after.values()].map(({ node }) => node));
  [...parent.children].filter((child) => !nodes.has(child)).forEach((child) => child.remove());
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
  if (document.activeElement === document.body) after.get(focused)?.node.querySelector("a, summary")?.focus();
  drawn.set(parent, after);
}

/** `sync` for one value, or none. */
export const show = (parent, value, draw) => sync(parent, value ? [value] : [], () => 0, draw);

const escaped = (text) => text.replace(/[^]/g, (unit) => `\\u${unit.charCodeAt().toString(16).padStart(4, "0")}`);

/** A value as JSON. Characters that cannot be seen, or that reorder their neighbours, are spelled out. */
export const json = (value) =>
  h("pre.code", JSON.stringify(value, null, 2).replace(/(?![ \n])[\p{C}\p{Z}\p{DI}]/gu, escaped));

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1).replace(/\.?$/, ".");
export const count = (number) => number.toLocaleString("en");
export const jobUrl = (id) => `#/jobs/${encodeURIComponent(id)}`;

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(Math.max(seconds, 0) * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
}

const RELATIVE = new Intl.RelativeTimeFormat("en", { style: "short" });
const UNITS = Object.entries({ day: 86400, hour: 3600, minute: 60 });

function relative(moment) {
  const seconds = (Date.parse(moment) - Date.now()) / 1000;
  const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? [];
  return unit ? RELATIVE.format(Math.round(seconds / size), unit) : seconds > 5 ? "within a minute" : "just now";
}

export const time = (moment) => h("time", { datetime: moment, title: new Date(moment).toString() }, relative(moment));
setInterval(() => document.querySelectorAll("time").forEach((node) => fill(node, relative(node.dateTime))), 10_000);

const STATES = {
  queued: ["Queued", "idle"],
  executing: ["Running", "busy"],
  cancelling: ["Stopping", "busy"],
  awaiting_approval: ["Needs approval", "wait"],
  awaiting_feedback: ["Needs feedback", "wait"],
  needs_review: ["Needs review", "wait"],
  rejected: ["Rejected", "bad"],
  completed: ["Completed", "good"],
  failed: ["Failed", "bad"],
  cancelled: ["Cancelled", "idle"],
  applied: ["Happened", "good"],
  not_applied: ["Did not happen", "idle"],
  uncertain: ["Uncertain", "wait"],
  pending: ["In flight", "busy"],
};

export const stateName = (state) => STATES[state][0];
export const badge = (state) => h(`span.badge.${STATES[state][1]}`, stateName(state));
export const jobBadge = (job) => badge(job.phase === "done" ? job.status : job.phase);
export const empty = (title, advice) => h(".empty", h("strong", title), h("p", advice));
export const labelled = (label, control) => h("label.field", h("span", label), control);
export const facts = (pairs) =>
  h(
    "dl.facts",
    Object.entries(pairs).map(([name, value]) => value && h("", h("dt", name), h("dd", value))),
  );

/** A place for a page's error, and the function that sets or clears it. */
export function errorSlot() {
  const slot = h("", { role: "alert" });
  return [slot, (error) => show(slot, error?.message, (message) => h("p.notice.bad", sentence(message)))];
}

export function toast(message) {
  const note = h("p", message);
  fill(document.querySelector("#toast"), note);
  setTimeout(() => note.remove(), 5000);
}

/** Ask before acting. `act` gets the form's fields; if it throws, the dialog stays and says why. */
export function confirm({ title, body, verb, danger, act }) {
  const [errors, setError] = errorSlot();
  const submit = h(danger ? "button.danger" : "button.primary", verb);
  async function onsubmit(event) {
    event.preventDefault();
    submit.disabled = true;
    try {
      const message = await act(Object.fromEntries(new FormData(event.target)));
      dialog.close();
      toast(message);
    } catch (error) {
      setError(error);
      submit.disabled = false;
    }
  }
  const back = h("button", { type: "button", onclick: () => dialog.close() }, "Back");
  const form = h("form", { onsubmit }, h("h2", title), body, errors, h(".actions", back, submit));
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}
