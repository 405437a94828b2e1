// What a job waits for other than a person: a timer, a signal, its children or its next try.

import { may, maySteer, parseExactly, path, post } from "../core/api.js";
import { draftText } from "../core/drafts.js";
import { count, fullTime, randomSuffix, sentence } from "../core/format.js";
import { html } from "../core/view.js";
import { Notice, time } from "../parts/basics.js";
import { Button, Field } from "../parts/controls.js";
import { Confirm, openDialog } from "../parts/dialog.js";
import { RESUME_WARNING, resume } from "./actions.js";
import { Cause } from "./outcome.js";

const MOST_SHOWN = 10;

function askForSignal(job, name) {
  // One key for the dialog, so that a signal which is sent again after a lost answer counts once.
  const [draft, key] = [`${job.state_id} signal ${name}`, `console-${randomSuffix()}${randomSuffix()}`];
  async function act() {
    let payload;
    try {
      payload = parseExactly(draftText(draft).trim() || "null");
    } catch (error) {
      throw new Error(`that is not JSON: ${error.message}`);
    }
    await post(path`/jobs/${job.action_id}/signals/${name}`, payload, { "Idempotency-Key": key });
    return `Sent ${name}`;
  }
  openDialog(html`
    <${Confirm} title="Send the signal ${name}?" verb="Send" drafts=${draft} act=${act}>
      <p>${job.action_id} goes on as if the system that it waits for had sent this.</p>
      <${Field} label="Payload, as JSON" hint="Text needs its quotes. An empty field sends null." rows="4"
        draft=${draft} />
    <//>
  `);
}

function askToTryNow(job) {
  const act = async () => (await resume(job), `Trying ${job.action_id} again`);
  openDialog(
    html`<${Confirm} title="Try ${job.action_id} now?" verb="Try now" act=${act}><p>${RESUME_WARNING}</p><//>`,
  );
}

const progressOf = ({ total, running, completed, failed }) =>
  `Of ${count(total)}: ${count(completed)} completed, ${count(running)} running and ${count(failed)} failed.`;

const due = (at) => html`${time(at)}, on ${fullTime(at)}`;

/** For each kind of wait, a title and what there is to say. */
const DESCRIPTIONS = {
  timer: ({ request_id, due_at }) =>
    request_id === "start_at"
      ? ["Starts later", html`It starts ${due(due_at)}.`]
      : ["Sleeping", html`It wakes ${due(due_at)}.`],
  signal: ({ name, due_at }, job) => [
    `Waits for the signal ${name}`,
    html`<div class="spread">
      <p>${due_at ? html`It gives up ${due(due_at)}.` : "It has no timeout."}</p>
      ${maySteer() && html`<${Button} kind="small" onClick=${() => askForSignal(job, name)}>Send ${name}<//>`}
    </div>`,
  ],
  jobs: ({ crew_id }, job) => [`Waits for its children in ${crew_id}`, job.children && progressOf(job.children)],
  retry: ({ due_at, failures, max_attempts, error }, job, cause) => [
    `Try ${failures} of ${max_attempts} failed`,
    html`<div class="stack tight">
      <div class="spread">
        <p>${error && sentence(error.message)} The next try is ${due(due_at)}.</p>
        ${maySteer() && html`<${Button} kind="small" onClick=${() => askToTryNow(job)}>Try now<//>`}
      </div>
      ${cause !== null && html`<${Cause} job=${job} id=${cause} />`}
    </div>`,
  ],
};

export function Waits({ job, cause }) {
  const waits = job.waiting_for.filter(({ kind }) => kind in DESCRIPTIONS);
  function notice(wait) {
    const [title, body] = DESCRIPTIONS[wait.kind](wait, job, cause);
    const heading = wait.step ? `${title} · ${wait.step}` : title;
    return html`<${Notice} key=${wait.request_id} tone="busy" title=${heading}>${body}<//>`;
  }
  const unseen = job.phase === "awaiting_approval" && job.waiting_for.filter(({ kind }) => kind === "approval");
  return html`
    ${waits.slice(0, MOST_SHOWN).map(notice)}
    ${waits.length > MOST_SHOWN && html`<${Notice}>It has ${count(waits.length - MOST_SHOWN)} more waits.<//>`}
    ${
      unseen &&
      !may("operator", "approver") &&
      html`<${Notice} tone="wait" title="Waits for an approver">${unseen.map(({ name }) => name).join(", ")}<//>`
    }
    ${job.held && html`<${Notice} title="Waits in place">It stays in memory while it waits. ${sentence(job.held)}<//>`}
  `;
}
