// A page with a live table, filters that live in the address, a look-up by id, and older pages.

import { get, keepFresh } from "./api.js";
import { empty, errorSlot, h, show, sync } from "./dom.js";

export function listing({ title, name, query, signal, filters, extra, lookUp, columns, keyOf, cells, nothing }) {
  const address = (changes) => {
    const kept = Object.entries({ ...query, cursor: "", ...changes }).filter(([, value]) => value);
    return `#/${title.toLowerCase()}?${new URLSearchParams(kept)}`;
  };
  const tabs = Object.entries(filters).map(([label, { status, phase }]) => {
    const current = status === query.status && phase === query.phase;
    return h("a", { href: address({ status, phase }), "aria-current": current && "true" }, label);
  });
  const onsubmit = (event) => {
    event.preventDefault();
    if (search.value.trim()) location.hash = lookUp.url(search.value.trim());
  };
  const search = h("input", { type: "search", placeholder: lookUp.hint, "aria-label": lookUp.hint });
  const [errors, setError] = errorSlot();
  const [rows, blank, pager] = [h("tbody"), h("", h(".empty", "Loading…")), h("")];
  const head = h(
    "thead",
    h(
      "tr",
      columns.map(([label, kind]) => h("th", { scope: "col", class: kind }, label)),
    ),
  );
  const row = (item) =>
    h(
      "tr",
      cells(item).map((cell, index) => h("td", { class: columns[index][1] }, cell)),
    );

  async function refresh() {
    const page = await get(`/${name}`, query);
    sync(rows, page[name], keyOf, row);
    const filtered = Object.keys(query).length > 0;
    show(blank, !page[name].length, () =>
      filtered ? empty("Nothing matches", "Try another filter.") : empty(...nothing),
    );
    show(pager, (query.cursor || page.next_cursor) && [page.next_cursor], ([cursor]) =>
      h(
        ".actions.pager",
        query.cursor && h("a.button", { href: address({}) }, "Newest"),
        cursor && h("a.button", { href: address({ cursor }) }, "Older"),
      ),
    );
  }
  keepFresh(refresh, setError, signal);

  return [
    h(".heading", h("h1", title), h(".actions", extra?.(address), h("form", { role: "search", onsubmit }, search))),
    h("nav.tabs", { "aria-label": "Filter" }, tabs),
    errors,
    h(".panel.scrolls", h("table", head, rows), blank),
    pager,
  ];
}
