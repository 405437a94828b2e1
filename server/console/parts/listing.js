// The parts of a page that lists things: tabs, a table that holds still, and the way to further pages.

import { count } from "../core/format.js";
import { changed, route } from "../core/router.js";
import { useSteady } from "../core/steady.js";
import { html, useLayoutEffect, useRef } from "../core/view.js";
import { Button } from "./controls.js";

/** Each tab is its label, the filters that it sets, and perhaps a count. */
export function Tabs({ label, tabs }) {
  const [{ query }, strip] = [route.use(), useRef()];
  // On a phone the strip scrolls sideways, and a link may have chosen a tab at its far end.
  useLayoutEffect(() => {
    const current = strip.current.querySelector("[aria-current]");
    strip.current.scrollLeft = current ? current.offsetLeft + current.offsetWidth - strip.current.clientWidth : 0;
  }, []);
  const cleared = Object.fromEntries(tabs.flatMap(([, filters]) => Object.keys(filters).map((name) => [name, ""])));
  const link = ([text, filters, number]) => {
    const current = Object.keys(cleared).every((name) => (query[name] ?? "") === (filters[name] ?? ""));
    return html`
      <a key=${text} href=${changed({ ...cleared, ...filters })} aria-current=${current ? "true" : null}>
        ${text}${number !== undefined && html` <span class="count">${count(number)}</span>`}
      </a>
    `;
  };
  return html`<nav class="tabs" ref=${strip} aria-label=${label}>${tabs.map(link)}</nav>`;
}

/** The line above a list. It always has the same height, so that news of more rows moves nothing. */
export const ListBar = ({ list, children }) => html`
  <div class="list-bar">
    <div class="actions">${children}</div>
    <span role="status" class="quiet">${list.waiting > 0 && `${count(list.waiting)} new`}</span>
    <${Button} kind="small" off=${!list.behind} onClick=${list.settle}>Update list<//>
  </div>
`;

export function Pager({ next, first = "Newest", more = "Older" }) {
  const { query } = route.use();
  const link = (text, cursor, on) =>
    on
      ? html`<a class="button" href=${changed({ cursor })}>${text}</a>`
      : html`<span class="button unused">${text}</span>`;
  return html`
    <nav class="actions end" aria-label="Paging">${link(first, "", query.cursor)}${link(more, next, next)}</nav>
  `;
}

/** `columns` are each a heading and a class. `cells(item, gone)` gives one cell for each. */
export function Table({ name, columns, items, keyOf, cells, hold, bar, empty }) {
  const list = useSteady(items, keyOf, { hold });
  const row = ({ key, item, gone }) => html`
    <tr key=${key} class=${gone ? "gone" : null} title=${gone ? "No longer in this list, and no longer updated" : null}>
      ${cells(item, gone).map((cell, index) => html`<td class=${columns[index][1]}>${cell}</td>`)}
    </tr>
  `;
  return html`
    <${ListBar} list=${list}>${bar?.(list.rows)}<//>
    <div class="panel" ref=${list.ref}>
      ${
        list.rows.length
          ? html`<table class=${name}>
            <thead><tr>${columns.map(([text, kind]) => html`<th scope="col" class=${kind}>${text}</th>`)}</tr></thead>
            <tbody>${list.rows.map(row)}</tbody>
          </table>`
          : empty
      }
    </div>
  `;
}
