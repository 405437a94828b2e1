// A job's steps, model calls and effects, on one time axis.

import { receiptUrl } from "./effects.js";
import { count, duration, facts, h, json, sync } from "./dom.js";

const began = (entry) => Date.parse(entry.started_at) / 1000;

/** Places moments from 0 to 1. A pause between two attempts, which can last for days, takes no room. */
function axis(entries) {
  const moments = entries.flatMap((entry) => [began(entry), began(entry) + (entry.seconds ?? 0)]).sort((a, b) => a - b);
  const firsts = new Map();
  entries.forEach((entry) => firsts.set(entry.attempt, Math.min(began(entry), firsts.get(entry.attempt) ?? Infinity)));
  const restarts = new Set(firsts.values());
  const places = new Map();
  let total = 0;
  moments.forEach((moment, index) => {
    total += index && !restarts.has(moment) ? moment - moments[index - 1] : 0;
    places.set(moment, total);
  });
  return (moment) => Math.round((places.get(moment) / (total || 1)) * 200) / 200;
}

function row({ entry, from, to, live }) {
  const open = entry.status === "started";
  const marks = [
    entry.replayed && h("span.tag.good", { title: "Taken from the journal; the work was not done again" }, "replayed"),
    entry.recovered && h("span.tag.good", { title: "The result came from its receipt" }, "recovered"),
    entry.error && h("span.tag.bad", entry.error.type),
    entry.status === "superseded" && h("span.tag", "tried again"),
    open && (live ? h("span.tag.busy", "running") : h("span.tag.wait", "unfinished")),
  ];
  const part = (label, node) => h(".block", h("h4", label), node);
  const details = () => [
    entry.arguments !== null && part("Arguments", json(entry.arguments)),
    entry.result !== null && part("Result", json(entry.result)),
    entry.error?.text && part("Error", h("pre.code", entry.error.traceback || entry.error.text)),
    facts({
      Began: new Date(entry.started_at).toLocaleString(),
      Attempt: String(entry.attempt || "inherited"),
      Receipt: entry.receipt_id && h("a.id", { href: receiptUrl(entry.receipt_id) }, entry.receipt_id),
    }),
  ];
  const style = { "--from": from, "--to": open && live ? 1 : to };
  const summary = h(
    "summary",
    h(
      "span.what",
      { style: { "--depth": entry.depth } },
      h("span.kind", entry.kind),
      h("span.name", entry.name),
      marks,
    ),
    h("span.track", h("span.span", { style })),
    h("span.number", entry.usage.total_tokens && count(entry.usage.total_tokens)),
    h("span.number", entry.seconds !== null && duration(entry.seconds)),
  );
  const ontoggle = ({ target }) => target.childElementCount === 1 && target.append(h(".more", details()));
  return h("details.entry", { ontoggle, "data-kind": entry.kind, "data-status": entry.status }, summary);
}

export function drawTimeline(parent, timeline, job) {
  const entries = timeline.filter(({ kind }) => kind !== "memo");
  const place = axis(entries);
  const rows = entries.map((entry, index) => ({
    entry,
    index,
    from: place(began(entry)),
    to: place(began(entry) + (entry.seconds ?? 0)),
    live: job.phase === "executing",
  }));
  sync(parent, rows, ({ index }) => index, row);
}
