// How a job has ended, or why it has not: the first thing on its page.

import { get, may, path } from "../core/api.js";
import { sentence, words } from "../core/format.js";
import { useLive } from "../core/live.js";
import { receiptUrl } from "../core/router.js";
import { html } from "../core/view.js";
import { Block, Notice, Pending, Section } from "../parts/basics.js";

const REVIEWS = {
  Interrupted: "Stopped in code that may not be safe to repeat",
  ReplayDrift: "Stopped because it no longer does what it recorded",
};

export const awaitsResolution = (job) => job.phase === "needs_review" && job.uncertain_effects.length > 0;
export const explanation = (job) => (job.error ? sentence(job.error.message) : "");

/** Why a job has stopped, in a few words. */
export function headline(job) {
  const { type, failure_class } = job.error;
  if (Object.hasOwn(REVIEWS, type)) return REVIEWS[type];
  if (awaitsResolution(job)) return "Stopped at an uncertain effect";
  if (type === "OutcomeUncertain" && !job.uncertain_effects.length) return "Its effect has been resolved";
  return type === "Rejected" || job.phase === "needs_review" ? type : `${type} · ${words(failure_class)}`;
}

/** The code that raised is at the end of a traceback, under many frames of CrewAI's and our own. */
const showEnd = (event) => event.target.querySelector("pre").scrollTo(0, 1e9);

/** The exception itself, which only an operator may read. */
export function Cause({ job, id }) {
  const { data } = useLive(() => get(path`/jobs/${job.action_id}/timeline/entry`, { id }), id, { every: 0 });
  if (!data?.error) return null;
  const { type, text, traceback } = data.error;
  return html`
    <div class="stack tight">
      <${Block} label="Cause" text="${type}: ${text}" />
      ${
        traceback &&
        html`<details onToggle=${showEnd}><summary>Traceback</summary><${Block} text=${traceback} /></details>`
      }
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
          : "Code that has no receipt was cut off when the job stopped. The timeline shows how far it got."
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
  const inDoubt = job.uncertain_outcome || job.uncertain_effects.length > 0;
  return html`
    ${
      error &&
      html`<${Notice} tone=${job.phase === "needs_review" ? "wait" : "bad"} title=${headline(job)}>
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
