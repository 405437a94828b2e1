// The rows of a timeline: fetching what has changed, nesting them, and placing them on one time axis.

import { get, path } from "../core/api.js";

export async function readOutline(actionId, held = { rows: [], cursor: "" }) {
  let { rows, cursor } = held;
  let outline;
  do {
    outline = await get(path`/jobs/${actionId}/outline`, { cursor });
    if (outline.pages.length || outline.total < rows.length) rows = rows.slice(0, outline.total);
    for (const page of outline.pages) rows.splice(page.start, page.rows.length, ...page.rows);
    cursor = outline.next_cursor;
  } while (outline.more);
  return { rows, cursor, cause: outline.cause };
}

export const isProblem = (row) => Boolean(row.error_type) || row.outcome === "uncertain";
export const isOpenEnded = (row) => row.status === "started" && !row.error_type;

/** By the id of each row, or null for the top: its `children`, how many rows it holds, and whether one is a problem. */
export function nest(rows) {
  const nodes = new Map(
    [null, ...rows.map(({ id }) => id)].map((id) => [id, { children: [], size: 0, troubled: false }]),
  );
  const parents = new Map(rows.map(({ id, parent }) => [id, nodes.has(parent) ? parent : null]));
  for (const row of rows) {
    nodes.get(parents.get(row.id)).children.push(row);
    for (let id = parents.get(row.id); id !== undefined; id = parents.get(id)) {
      const node = nodes.get(id);
      node.size += 1;
      node.troubled ||= isProblem(row);
    }
  }
  return nodes;
}

export const began = (row) => Date.parse(row.started_at) / 1000;
export const ended = (row) => began(row) + (row.seconds ?? 0);

/** Places moments from 0 to 1. A pause between two attempts, which can last for days, takes no room. */
export function axis(rows) {
  const moments = rows.flatMap((row) => [began(row), ended(row)]).sort((a, b) => a - b);
  const firsts = new Map();
  for (const row of rows) firsts.set(row.attempt, Math.min(began(row), firsts.get(row.attempt) ?? Infinity));
  // A wait ends when it is answered, before the attempt that takes the answer begins.
  const afterPause = new Set([
    ...firsts.values(),
    ...rows.filter(({ kind }) => ["wait", "feedback"].includes(kind)).map(ended),
  ]);
  const places = new Map();
  let total = 0;
  moments.forEach((moment, index) => {
    total += index && !afterPause.has(moment) ? moment - moments[index - 1] : 0;
    places.set(moment, total);
  });
  return (moment) => places.get(moment) / (total || 1);
}
