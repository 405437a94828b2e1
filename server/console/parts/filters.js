// Finding jobs and effects: by text, crew, tag and time.

import { get } from "../core/api.js";
import { useLive } from "../core/live.js";
import { changed, go, pageUrl, route } from "../core/router.js";
import { html, useId, useLayoutEffect, useState } from "../core/view.js";
import { Select } from "./controls.js";

const PERIODS = [
  ["", "Any time"],
  ["1h", "Last hour"],
  ["24h", "Last 24 hours"],
  ["7d", "Last 7 days"],
  ["30d", "Last 30 days"],
];

export const useCrews = () => useLive(async () => (await get("/health")).crews, "crews", { every: 0 }).data;

/** Takes effect on Enter, or when it loses the focus. */
function TextFilter({ name, label, ...rest }) {
  const applied = route.use().query[name] ?? "";
  const [[text, setText], id] = [useState(applied), useId()];
  useLayoutEffect(() => setText(applied), [applied]);
  const apply = ({ target }) => target.value.trim() !== applied && go(changed({ [name]: target.value.trim() }));
  return html`
    <div class="field ${name === "search" ? "search" : ""}">
      <label for=${id}>${label}</label>
      <input id=${id} value=${text} onInput=${(event) => setText(event.target.value)} onChange=${apply}
        onKeyDown=${(event) => event.key === "Enter" && apply(event)} autocomplete="off" ...${rest} />
    </div>
  `;
}

export function Choice({ name, ...rest }) {
  const value = route.use().query[name];
  return html`<${Select} value=${value} onChange=${(chosen) => go(changed({ [name]: chosen }))} ...${rest} />`;
}

/** `others` names the filters that only a link can set, each with its label, so that none is in force unseen. */
export function Filters({ hint, others = {}, children }) {
  const { section, query } = route.use();
  const crews = [["", "All crews"], ...(useCrews() ?? []).map((crew) => [crew, crew])];
  const linked = Object.entries({ until: "Until", ended_since: "Ended since", ...others }).filter(
    ([name]) => query[name],
  );
  return html`
    <div class="filters" role="search">
      <${TextFilter} name="search" label="Search" type="search" placeholder=${hint} />
      <${Choice} name="crew_id" label="Crew" options=${crews} />
      <${Choice} name="since" label="Time" options=${PERIODS} />
      <${TextFilter} name="tag" label="Tag" placeholder="name=value" />
      ${children}
    </div>
    ${
      linked.length > 0 &&
      html`<p class="actions">
      ${linked.map(([name, label]) => html`<span class="tag">${label}: ${query[name]}</span>`)}
      <a href=${pageUrl(section)}>Clear the filters</a>
    </p>`
    }
  `;
}

/** A search on one page may have been meant for the other, so each says what the other would find. */
export function AlsoFound({ section, list, noun }) {
  const { search, crew_id, since, tag } = route.use().query;
  const query = { search, crew_id, since, tag };
  const { data } = useLive(() => get(`/${list}`, { ...query, limit: 10 }), JSON.stringify(query), { every: 0 });
  const found = data?.[list].length;
  const text = `${found}${data?.next_cursor ? "+" : ""} ${found === 1 ? `${noun} matches` : `${noun}s match`}`;
  return html`<p class="also">${found > 0 && html`<a href=${pageUrl(section, query)}>${text} this search</a>`}</p>`;
}
