// What all cards share. A card that has been dealt with keeps its place and its buttons, and says what became of it.

import { now } from "../core/api.js";
import { sentence } from "../core/format.js";
import { useLive } from "../core/live.js";
import { html } from "../core/view.js";
import { jobLink, tagLinks, time } from "../parts/basics.js";

const SOON_MILLISECONDS = 3600_000;

/** An item may leave the list only because others came before it, so ask what became of it. */
export const useFate = (item, gone, look) =>
  useLive(async () => (gone ? look() : null), item.key, { when: gone, every: gone ? 5000 : 0 }).data;

export function Card({ item, badge, title, closed, status, error, actions, children }) {
  const soon = Date.parse(item.due_at) - now() < SOON_MILLISECONDS;
  const urgency = closed ? "unused" : soon ? "soon" : "";
  return html`
    <article class="panel card ${closed ? "closed" : ""}" aria-label=${title}>
      <header>
        <h3 tabindex="-1" data-stop>${title}</h3>
        ${badge}
      </header>
      <p class="about">
        ${item.job && html`${jobLink(item.job.action_id)}<span>${item.job.crew_id}</span>${tagLinks(item.job.tags)}`}
      </p>
      <p class="about">
        <span>Arrived ${time(item.since)}</span>
        ${item.due_at && html`<span class=${urgency}>Expires ${time(item.due_at)}</span>`}
      </p>
      ${children}
      <footer>
        <div class="actions">${actions}</div>
        <p role="status" class="outcome">
          ${error && html`<span class="bad">${sentence(error.message)} </span>`}${status}
        </p>
      </footer>
    </article>
  `;
}

export const needs = (role) => `This needs a token with the ${role} role.`;
