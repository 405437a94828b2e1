// A job's steps, model calls and effects as a tree that folds, however many there are.

import { count, plural } from "../core/format.js";
import { html, useId, useMemo, useRedraw, useRef, useState } from "../core/view.js";
import { Empty, Section } from "../parts/basics.js";
import { Button, Select } from "../parts/controls.js";
import { Row } from "./row.js";
import { axis, isOpenEnded, isProblem, nest } from "./tree.js";

/** A timeline of up to this many rows starts unfolded. */
const SHORT = 60;
/** How many rows of one list show at first, and how many more each request adds. */
const [FIRST, MORE] = [25, 100];
const VIEWS = {
  "": ["Everything", () => true],
  effects: ["Effects", ({ kind }) => kind === "effect" || kind === "undo"],
  steps: ["Steps and tasks", ({ kind }) => kind === "step" || kind === "task"],
  problems: ["Problems", isProblem],
  unfinished: ["Not finished", isOpenEnded],
};

/** What the reader has unfolded, opened and asked for. It is kept by row id, so that no update undoes it. */
function useReading() {
  const redraw = useRedraw();
  const reading = useRef({ unfolded: new Map(), open: new Set(), revealed: new Set(), drawn: new Set() }).current;
  const change = (work) => () => (work(), redraw());
  return { ...reading, change };
}

export function Timeline({ job, rows: all }) {
  const rows = useMemo(() => all.filter(({ kind }) => kind !== "memo"), [all]);
  const [nodes, place] = useMemo(() => [nest(rows), axis(rows)], [rows]);
  const [[view, setView], [text, setText], id] = [useState(""), useState(""), useId()];
  const { unfolded, open, revealed, drawn, change } = useReading();
  const filtered = Boolean(view || text.trim());

  function line(row, depth) {
    const node = nodes.get(row.id);
    // Decided once, so that a row never folds by itself. A new try takes over the calls of the one before it.
    if (node.size && !unfolded.has(row.id)) {
      const takenOver = node.children.some((child) => drawn.has(child.id));
      unfolded.set(row.id, rows.length <= SHORT || !depth || node.troubled || takenOver);
    }
    if (!filtered) drawn.add(row.id);
    const inside = filtered ? 0 : node.size;
    const onFold = change(() => unfolded.set(row.id, !unfolded.get(row.id)));
    const onOpen = change(() => open.delete(row.id) || open.add(row.id));
    return [
      html`<${Row} key=${row.id} row=${row} job=${job} depth=${depth} place=${place} inside=${inside}
        unfolded=${unfolded.get(row.id)} onFold=${onFold} open=${open.has(row.id)} onOpen=${onOpen} />`,
      ...(inside && unfolded.get(row.id) ? lines(node.children, depth + 1) : []),
    ];
  }

  function gap(skipped, depth) {
    const reveal = (some) => (event) => {
      // The buttons go, so the focus moves to the row that takes their place.
      const before = event.currentTarget.closest("li").previousElementSibling;
      change(() => some.forEach((row) => revealed.add(row.id)))();
      requestAnimationFrame(() =>
        before.nextElementSibling?.querySelector("button:not(.fold)")?.focus({ preventScroll: true }),
      );
    };
    return html`
      <li key="gap ${skipped[0].id}" class="gap actions" style=${{ "--depth": Math.min(depth, 6) }}>
        <${Button} kind="small"
          onClick=${reveal(skipped.slice(0, MORE))}>Show next ${Math.min(MORE, skipped.length)}<//>
        <${Button} kind="small" off=${skipped.length <= FIRST} onClick=${reveal(skipped.slice(-FIRST))}>
          Show last ${FIRST}
        <//>
        <span class="quiet">${count(skipped.length)} not shown</span>
      </li>
    `;
  }

  /** The first rows of a list, its last few problems, and whatever the reader has asked for. */
  function lines(siblings, depth) {
    const troubled = new Set(siblings.filter((row) => isProblem(row) || nodes.get(row.id).troubled).slice(-3));
    const shown = [];
    let skipped = [];
    siblings.forEach((row, index) => {
      if (troubled.has(row)) revealed.add(row.id);
      if (index >= FIRST && !revealed.has(row.id) && !open.has(row.id)) return skipped.push(row);
      shown.push(...(skipped.length ? [gap(skipped, depth)] : []), ...line(row, depth));
      skipped = [];
    });
    return skipped.length ? [...shown, gap(skipped, depth)] : shown;
  }

  const wanted = (row) => VIEWS[view][1](row) && row.name.toLowerCase().includes(text.trim().toLowerCase());
  const top = filtered ? rows.filter(wanted) : nodes.get(null).children;
  return html`
    <${Section} title="Timeline" aside=${html`<span class="quiet">${plural(rows.length, "row")}</span>`}>
      <div class="filters inline">
        <div class="field search">
          <label for=${id}>Find a call</label>
          <input id=${id} type="search" placeholder="Name" value=${text}
            onInput=${(event) => setText(event.target.value)} />
        </div>
        <${Select} label="Show" value=${view} onChange=${setView}
          options=${Object.entries(VIEWS).map(([v, [t]]) => [v, t])} />
      </div>
      ${
        top.length
          ? html`<div class="legend" aria-hidden="true">
              <span>Call</span><span class="tokens">Tokens</span><span>Took</span>
            </div>
            <ul class="timeline">${lines(top, 0)}</ul>`
          : html`<${Empty} title=${filtered ? "No call matches" : "Nothing has been recorded yet"} />`
      }
    <//>
  `;
}
