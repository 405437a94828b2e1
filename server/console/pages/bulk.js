// Resuming or cancelling many jobs at once. The dialog lists them first, and then acts on exactly those.

import { post, rehearse } from "../core/api.js";
import { draftText } from "../core/drafts.js";
import { count, plural, sentence } from "../core/format.js";
import { useLive } from "../core/live.js";
import { html, useState } from "../core/view.js";
import { CANCEL_WARNING, RESUME_WARNING } from "../job/actions.js";
import { Notice, Pending } from "../parts/basics.js";
import { Arriving, Button, Check, Field } from "../parts/controls.js";
import { Confirm, openDialog } from "../parts/dialog.js";

const REASON = "bulk cancel";
const JOBS_A_REQUEST = 500;
const MOST_LISTED = 50;
const VERBS = {
  Resume: { url: "/jobs/resume", done: "Resumed", warning: RESUME_WARNING },
  Cancel: { url: "/jobs/cancel", done: "Cancelled", warning: CANCEL_WARNING },
};

async function preview(url, which) {
  const found = { done: [], refused: [] };
  let cursor;
  do {
    const page = await rehearse(url, { ...which, cursor });
    found.done.push(...page.done);
    found.refused.push(...page.refused);
    cursor = page.next_cursor;
  } while (cursor);
  return found;
}

const Names = ({ jobs }) => html`
  <ul class="repeats" tabindex="0">
    ${jobs
      .slice(0, MOST_LISTED)
      .map(({ action_id, reason }) => html`<li><code>${action_id}</code> ${reason && sentence(reason)}</li>`)}
    ${jobs.length > MOST_LISTED && html`<li>and ${count(jobs.length - MOST_LISTED)} more</li>`}
  </ul>
`;

function Bulk({ verb, ids, filter, onDone }) {
  const { url, done, warning } = VERBS[verb];
  const [everyPage, setEveryPage] = useState(false);
  const { data, error } = useLive(() => preview(url, everyPage ? { filter } : { job_ids: ids }), everyPage, {
    every: 0,
  });
  const cancelling = verb === "Cancel";
  async function act() {
    const reason = cancelling ? { reason: draftText(REASON).trim() || null } : {};
    const refused = [];
    for (let start = 0; start < data.done.length; start += JOBS_A_REQUEST) {
      const job_ids = data.done.slice(start, start + JOBS_A_REQUEST).map(({ action_id }) => action_id);
      refused.push(...(await post(url, { job_ids, ...reason })).refused);
    }
    const summary = `${done} ${plural(data.done.length - refused.length, "job")}`;
    if (refused.length) throw new Error(`${summary}, but not ${count(refused.length)}: ${refused[0].reason}`);
    onDone();
    return summary;
  }
  const label = `${verb} ${data ? plural(data.done.length, "job") : "jobs"}`;
  return html`
    <${Arriving} place=${data}>
      <${Confirm} title="${label}?" verb=${label} danger=${cancelling} off=${!data?.done.length} drafts=${REASON}
        act=${act}>
        ${
          filter &&
          html`<${Check} checked=${everyPage} onChange=${setEveryPage}>
          Every job that matches the filters, on any page
        <//>`
        }
        <p>${warning}</p>
        ${cancelling && html`<${Field} label="Reason (optional)" rows="2" maxlength="2048" draft=${REASON} />`}
        ${!data && html`<${Pending} error=${error} />`}
        ${data?.done.length > 0 && html`<${Names} jobs=${data.done} />`}
        ${
          data?.refused.length > 0 &&
          html`<${Notice} tone="wait" title="${plural(data.refused.length, "job")} will be left out">
            <${Names} jobs=${data.refused} />
          <//>`
        }
      <//>
    <//>
  `;
}

export function BulkBar({ jobs, ticked, setTicked, query: { cursor: _, limit: __, ...filters } }) {
  const ids = jobs.filter((job) => ticked.has(job.state_id)).map((job) => job.action_id);
  const filter = Object.keys(filters).length ? filters : null;
  const tickAll = (on) => setTicked(new Set(on ? jobs.map((job) => job.state_id) : []));
  const ask = (verb) =>
    openDialog(html`<${Bulk} verb=${verb} ids=${ids} filter=${filter} onDone=${() => tickAll(false)} />`);
  const button = (verb) =>
    html`<${Button} kind="small" off=${!ids.length} aria-label="${verb} selected"
      onClick=${() => ask(verb)}>${verb}<//>`;
  return html`
    <${Check} checked=${ids.length > 0 && ids.length === jobs.length} onChange=${tickAll}><span class="unseen">Select </span>All<//>
    ${Object.keys(VERBS).map(button)}
    <span class="quiet minor">${ids.length > 0 && `${ids.length} selected`}</span>
  `;
}
