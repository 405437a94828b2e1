// The small things that every page shows.

import { now } from "../core/api.js";
import { fullTime, json, relative, sentence } from "../core/format.js";
import { jobUrl, pageUrl } from "../core/router.js";
import { html, shared } from "../core/view.js";

const clock = shared(0);
setInterval(() => document.hidden || clock.set(Date.now()), 1000);

export function Time({ at }) {
  clock.use();
  return html`<time datetime=${new Date(at).toISOString()} title=${fullTime(at)}>${relative(at, now())}</time>`;
}

export const time = (at) => at && html`<${Time} at=${at} />`;
export const jobLink = (id) => id && html`<a class="id" href=${jobUrl(id)}>${id}</a>`;
export const tag = (text, tone = "") => html`<span class="tag ${tone}">${text}</span>`;

export const tagLinks = (tags = {}) =>
  Object.keys(tags).length > 0 &&
  html`<span class="tags">
    ${Object.entries(tags).map(([name, value]) => {
      const text = `${name}=${value}`;
      return html`<a class="tag" href=${pageUrl("jobs", { tag: text })}>${text}</a>`;
    })}
  </span>`;

/** Text that may be long scrolls in its own box, which the keyboard must be able to reach. */
export const Block = ({ label, value, text = json(value), prose }) => html`
  <div class="block">
    ${label && html`<div class="label">${label}</div>`}
    <pre class=${prose ? "prose" : "code"} tabindex=${text.length > 300 || text.split("\n").length > 10 ? 0 : null}>
      ${text}
    </pre>
  </div>
`;

export const Facts = ({ of }) => html`
  <dl class="facts">
    ${Object.entries(of)
      .filter(([, value]) => value)
      .map(([name, value]) => html`<div key=${name}><dt>${name}</dt><dd>${value}</dd></div>`)}
  </dl>
`;

export const Empty = ({ title, children }) =>
  html`<div class="empty"><strong>${title}</strong><p>${children}</p></div>`;

export const Notice = ({ tone = "", title, children }) => html`
  <div class="notice ${tone}">${title && html`<strong>${title}</strong>`}<div>${children}</div></div>
`;

export const Problem = ({ error }) => html`
  <div role="alert">${error && html`<${Notice} tone="bad">${sentence(error.message)}<//>`}</div>
`;

/** What stands in for data that has not come. */
export const Pending = ({ error }) =>
  error ? html`<${Problem} error=${error} />` : html`<p class="empty" role="status">Loading…</p>`;

export const Section = ({ title, aside, children }) => html`
  <section aria-label=${title}>
    <header><h2>${title}</h2>${aside}</header>
    <div class="panel">${children}</div>
  </section>
`;
