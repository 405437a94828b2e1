// How a job has ended, or why it has not: the first thing on its page.

import { get, may, path } from "../core/api.js";
import { sentence, words } from "../core/format.js";
import { useLive } from "../core/live.js";
import { receiptUrl } from "../core/router.js";
import { html } from "../core/view.js";
import { Block, Notice, Pending, Section } from "../parts/basics.js";

const isResolved = (job) => job.error.type === "OutcomeUncertain" && !job.uncertain_effects.length;

/** A job's error was written when it stopped. Its effects may have been resolved since. */
export function explanation(job) {
  if (!job.error) return "";
  const outdated = isResolved(job) && job.error.message.includes("may or may not");
  return outdated
    ? "The effect that stopped this job has been resolved, so it can be resumed."
    : sentence(job.error.message);
}

/** The exception itself, which only an operator may read. */
export function Cause({ job, id }) {
  const { data } = useLive(() => get(path`/jobs/${job.action_id}/timeline/entry`, { id }), id, { every: 0 });
  if (!data?.error) return null;
  const { type, text, traceback } = data.error;
  return html`
    <div class="stack tight">
      <${Block} label="Cause" text="${type}: ${text}" />
      ${traceback && html`<details><summary>Traceback</summary><${Block} text=${traceback} /></details>`}
    </div>
  `;
}

function Doubt({ job }) {
  const effects = job.uncertain_effects;
  const name = (effect, index) => [
    index > 0 && ", ",
    may("operator") ? html`<a href=${receiptUrl(effect.receipt_id)}>${effect.name}</a>` : effect.name,
  ];
  return html`
    <${Notice} tone="wait" title="The outcome is uncertain">
      ${
        effects.length
          ? ["It is not known whether this happened: ", effects.slice(0, 10).map(name), effects[10] ? ", …" : "."]
          : "Work was in flight when the job stopped. The timeline shows how far that got, and what is known now."
      }
    <//>
  `;
}

function Output({ job }) {
  const { data, error } = useLive(() => get(path`/jobs/${job.action_id}`), job.finished_at, { every: 0 });
  const block = (output) =>
    output?.raw ? html`<${Block} prose text=${String(output.raw)} />` : html`<${Block} value=${output} />`;
  return html`<${Section} title="Output">${data ? block(data.output) : html`<${Pending} error=${error} />`}<//>`;
}

export function Outcome({ job, cause }) {
  const { error, content_removed } = job;
  const title = error && (error.type === "Rejected" ? error.type : `${error.type} · ${words(error.failure_class)}`);
  const inDoubt = job.uncertain_outcome || job.uncertain_effects.length > 0;
  return html`
    ${
      error &&
      html`<${Notice} tone=${job.phase === "needs_review" ? "wait" : "bad"}
        title=${title}>
      <div class="stack tight">
        <p>${explanation(job)}</p>
        ${cause !== null && html`<${Cause} job=${job} id=${cause} />`}
      </div>
    <//>`
    }
    ${inDoubt && job.phase !== "needs_review" && html`<${Doubt} job=${job} />`}
    ${
      job.phase === "cancelling" &&
      html`<${Notice} title="Stopping">No new call begins. A call that is running has a few seconds to finish.<//>`
    }
    ${job.cancel_reason && html`<${Notice} title="Reason for the cancel"><p class="prose">${job.cancel_reason}</p><//>`}
    ${content_removed && html`<${Notice}>The content of this job was ${content_removed}. It never runs again.<//>`}
    ${job.status === "completed" && !content_removed && html`<${Output} job=${job} />`}
  `;
}
