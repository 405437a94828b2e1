// Which page the address names. Filters are part of it, so that a view can be bookmarked or sent to someone.

import { withQuery } from "./api.js";
import { shared, useLayoutEffect } from "./view.js";

function parse() {
  const [, place, search] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash);
  const [section, segment = ""] = place.split("/");
  // Unlike decodeURIComponent, this takes a mistyped escape without throwing.
  const id = new URLSearchParams(`id=${segment.replace(/[+&]/g, encodeURIComponent)}`).get("id");
  return { section: section || "jobs", id, query: Object.fromEntries(new URLSearchParams(search)) };
}

export const route = shared(parse());
addEventListener("hashchange", () => route.set(parse()));

export const jobUrl = (id) => `#/jobs/${encodeURIComponent(id)}`;
export const receiptUrl = (id) => `#/effects/${encodeURIComponent(id)}`;
export const pageUrl = (section, query) => withQuery(`#/${section}`, query);

/** This page with other filters, from its first item. */
export const changed = (filters) => pageUrl(route.get().section, { ...route.get().query, cursor: "", ...filters });

export function go(url) {
  location.hash = url;
  // Without waiting for the event, so that a second change of filter builds on this one.
  route.set(parse());
}

export const useTitle = (title) => useLayoutEffect(() => void (document.title = `${title} · crewledger`), [title]);
