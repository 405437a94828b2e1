// Starting a new job from this one's work, once the person has seen which effects will happen again.

import { get, may, path, post } from "../core/api.js";
import { draftText } from "../core/drafts.js";
import { count, json, plural, randomSuffix } from "../core/format.js";
import { useLive } from "../core/live.js";
import { go, jobUrl } from "../core/router.js";
import { html, useState } from "../core/view.js";
import { Notice, Pending, tag } from "../parts/basics.js";
import { Arriving, Button, Field } from "../parts/controls.js";
import { Confirm, openDialog } from "../parts/dialog.js";

const MOST_LISTED = 100;

function Repeats({ repeats }) {
  if (!repeats.length) return html`<${Notice} tone="good">No effect that has happened will happen again.<//>`;
  const line = ({ name, arguments: given, contact, undone }) =>
    html`<li>
      <strong>${name}</strong> <code>${given === null ? contact : json(given, 0).slice(0, 300)}</code>
      ${undone && [" ", tag("was undone")]}
    </li>`;
  return html`
    <${Notice} tone="wait" title="${plural(repeats.length, "effect")} will happen again">
      <ul class="repeats" tabindex="0">
        ${repeats.slice(0, MOST_LISTED).map(line)}
        ${repeats.length > MOST_LISTED && html`<li>and ${count(repeats.length - MOST_LISTED)} more</li>`}
      </ul>
    <//>
  `;
}

function Fork({ job, row }) {
  const [url, draft, from_row] = [path`/jobs/${job.action_id}/fork`, `${job.state_id} fork`, row?.id];
  // With an id of its own, a fork that is sent again after a lost answer is still one fork.
  const [suggested] = useState(() => `${job.action_id.slice(0, 200)}-fork-${randomSuffix()}`);
  const preview = () => (may("operator") ? get(url, { from_row }) : null);
  const { data, error } = useLive(preview, url, { every: 0 });
  async function act() {
    const fork = await post(url, { action_id: draftText(draft).trim() || suggested, ...(row && { from_row }) });
    go(jobUrl(fork.action_id));
    return `Forked ${job.action_id}`;
  }
  const keeps = row
    ? html`The new job keeps the work before this ${row.kind}, <strong>${row.name}</strong>, and does the rest anew.`
    : "The new job keeps all of this one's work. To redo a part, fork from its row of the timeline.";
  return html`
    <${Arriving} place=${data}>
      <${Confirm} title="Fork ${job.action_id}?" verb="Fork" off=${data === undefined} drafts=${draft} act=${act}>
        <p>${keeps}</p>
        <${Field} label="New action id" placeholder=${suggested} maxlength="256" draft=${draft} />
        ${data === undefined && html`<${Pending} error=${error} />`}
        ${data && html`<${Repeats} repeats=${data.repeats} />`}
        ${data === null && job.compensation && html`<${Notice} tone="wait">Undone effects will happen again.<//>`}
      <//>
    <//>
  `;
}

export function ForkButton({ job, row }) {
  const open = () => openDialog(html`<${Fork} job=${job} row=${row} />`);
  const off = job.status === "running" || job.content_removed;
  return html`<${Button} kind=${row && "small"} off=${off} onClick=${open}>${row ? "Fork from here" : "Fork"}<//>`;
}
