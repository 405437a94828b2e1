// What belongs to a job beside its timeline: its input, undos, children, approvals, webhooks and audit trail.

import { get, path } from "../core/api.js";
import { words } from "../core/format.js";
import { useLive } from "../core/live.js";
import { pageUrl, receiptUrl } from "../core/router.js";
import { html } from "../core/view.js";
import { verdict } from "../cards/approval.js";
import { deliveryBadge } from "../pages/deliveries.js";
import { Block, Pending, Section, jobLink, time } from "../parts/basics.js";
import { badge, jobBadge } from "../parts/states.js";

const LISTED = 10;

export function Input({ job }) {
  const { data, error } = useLive(() => get(path`/jobs/${job.action_id}/input`), job.state_id, { every: 0 });
  const content = data ? html`<${Block} value=${data.input} />` : html`<${Pending} error=${error} />`;
  return html`<${Section} title="Input">${content}<//>`;
}

const UNDO_STATES = {
  pending: ["To be undone", "busy"],
  undone: ["Undone", "good"],
  failed: ["Undo failed", "bad"],
  uncertain: ["Undo uncertain", "wait"],
  effect_uncertain: ["Resolve the effect first", "wait"],
};

export function Undos({ compensation: { status, cause, undos }, linked }) {
  const line = (undo) => html`
    <li key=${undo.receipt_id}>
      <div class="spread">
        <a class="id" href=${linked ? receiptUrl(undo.undo_receipt_id ?? undo.receipt_id) : null}>${undo.name}</a>
        ${badge(undo.status, ...(UNDO_STATES[undo.status] ?? []))}
      </div>
      ${undo.error && html`<p class="prose quiet">${undo.error}</p>`}
    </li>
  `;
  const summary = {
    running: "Its effects are being undone, the last one first.",
    done: "Its effects have been undone.",
    incomplete: "Some effects still stand. Once the cause is fixed, Undo tries them again.",
  }[status];
  const unfinishedFirst = undos.toSorted((a, b) => (a.status === "undone") - (b.status === "undone"));
  return html`
    <${Section} title="Undo">
      <ul class="lines">
        <li>The job ${cause === "failed" ? "failed" : `was ${cause}`}. ${summary}</li>
        ${unfinishedFirst.slice(0, 50).map(line)}
      </ul>
    <//>
  `;
}

/** A short list that is left out while it is empty. `all` is the address of the whole of it. */
function Related({ job, title, url, list, query, keyOf, line, all }) {
  const every = job.status === "running" ? 5000 : 15_000;
  const when = `${job.phase} ${job.attempt}`;
  const { data } = useLive(() => get(url, { limit: LISTED, ...query }), job.state_id, { every, when });
  const aside = all
    ? html`<a href=${all}>See all</a>`
    : data?.next_cursor && html`<span class="quiet">The latest only</span>`;
  return (
    data?.[list].length > 0 &&
    html`<${Section} title=${title} aside=${aside}>
      <ul class="lines">${data[list].map((item) => html`<li key=${item[keyOf]}>${line(item)}</li>`)}</ul>
    <//>`
  );
}

const spread = (left, right) => html`<div class="spread"><span>${left}</span>${right}</div>`;
const jobLine = (job) => spread(jobLink(job.action_id), jobBadge(job));

export const Children = ({ job }) => html`
  <${Related} job=${job} title="Children" url="/jobs" list="jobs" query=${{ parent: job.action_id }} keyOf="state_id"
    line=${jobLine} all=${pageUrl("jobs", { parent: job.action_id })} />
`;

export const Approvals = ({ job }) => html`
  <${Related} job=${job} title="Approvals" url="/approvals" list="approvals" keyOf="approval_id"
    query=${{ action_id: job.action_id, status: "all", limit: 50 }}
    line=${(each) => html`
      ${spread(html`<strong>${each.name}</strong>`, time(each.decided_at))}
      <p class="prose">${verdict(each)}</p>
    `} />
`;

export const Deliveries = ({ job }) => html`
  <${Related} job=${job} title="Undelivered webhooks" url="/deliveries" list="deliveries" keyOf="delivery_id"
    query=${{ action_id: job.action_id }} line=${(each) => spread(each.type, deliveryBadge(each))}
    all=${pageUrl("webhooks", { action_id: job.action_id })} />
`;

export const History = ({ job }) => html`
  <${Related} job=${job} title="Who did what" url="/audit" list="entries" keyOf="entry_id"
    query=${{ action_id: job.action_id, limit: 20 }}
    line=${(each) => spread(html`<strong>${each.actor}</strong> ${words(each.action)}`, time(each.time))} />
`;
