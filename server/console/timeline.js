// A job's steps, model calls and effects, on one time axis.

import { receiptUrl } from "./effects.js";
import { count, duration, facts, h, json, sync } from "./dom.js";

const began = (entry) => Date.parse(entry.started_at) / 1000;

/** Places moments from 0 to 1. A pause between two attempts, which can last for days, takes no room. */
function axis(entries, now) {
  const moments = entries.flatMap((entry) => [began(entry), began(entry) + (entry.seconds ?? 0)]);
  if (now) moments.push(now);
  moments.sort((a, b) => a - b);
  const firsts = new Map();
  entries.forEach((entry) => firsts.set(entry.attempt, Math.min(began(entry), firsts.get(entry.attempt) ?? Infinity)));
  const restarts = new Set(firsts.values());
  const places = new Map();
  let total = 0;
  moments.forEach((moment, index) => {
    total += index && !restarts.has(moment) ? moment - moments[index - 1] : 0;
    places.set(moment, total);
  });
  return (moment) => places.get(moment) / (total || 1);
}

function row({ entry, open }) {
  const marks = [
    entry.replayed && h("span.tag.good", { title: "Taken from the journal; the work was not done again" }, "replayed"),
    entry.recovered && h("span.tag.good", { title: "The result came from its receipt" }, "recovered"),
    entry.error && h("span.tag.bad", entry.error.type),
    entry.status === "superseded" && h("span.tag", "tried again"),
    open && h(open === "running" ? "span.tag.busy" : "span.tag.wait", open),
  ];
  const part = (label, node) => h(".block", h("h4", label), node);
  const details = () => [
    entry.arguments !== null && part("Arguments", json(entry.arguments)),
    entry.result !== null && part("Result", json(entry.result)),
    entry.error?.text && part("Error", h("pre.code", entry.error.text)),
    entry.error?.traceback && part("Traceback", h("pre.code", entry.error.traceback)),
    facts({
      Began: new Date(entry.started_at).toLocaleString(),
      Attempt: String(entry.attempt || "inherited"),
      Receipt: entry.receipt_id && h("a.id", { href: receiptUrl(entry.receipt_id) }, entry.receipt_id),
    }),
  ];
  const summary = h(
    "summary",
    h(
      "span.what",
      { style: { "--depth": entry.depth } },
      h("span.kind", entry.kind),
      h("span.name", entry.name),
      marks,
    ),
    h("span.track", h("span.span")),
    h("span.number", entry.usage.total_tokens && count(entry.usage.total_tokens)),
    h("span.number", entry.seconds !== null && duration(entry.seconds)),
  );
  const ontoggle = ({ target }) => target.childElementCount === 1 && target.append(h(".more", details()));
  return h("details.entry", { ontoggle, "data-kind": entry.kind, "data-status": entry.status }, summary);
}

export function drawTimeline(parent, timeline, job) {
  const entries = timeline.filter(({ kind }) => kind !== "memo");
  const live = job.phase === "executing";
  const place = axis(entries, live && Date.now() / 1000);
  const unended = live ? "running" : job.status === "running" ? "waiting" : "unfinished";
  const rows = entries.map((entry, index) => ({
    entry,
    index,
    open: entry.status === "started" && !entry.error && unended,
  }));
  sync(parent, rows, ({ index }) => index, row);
  // The bars of a running job move all the time. That alone must not redraw a row that someone is reading.
  entries.forEach((entry, index) => {
    const { style } = parent.children[index].querySelector(".span");
    style.setProperty("--from", place(began(entry)));
    style.setProperty("--to", rows[index].open ? 1 : place(began(entry) + (entry.seconds ?? 0)));
  });
}
