// What a person can do to a job. Each button is always in its place, and is off while it does not apply.

import { asHeader, may, path, post, remove } from "../core/api.js";
import { draftText } from "../core/drafts.js";
import { go, route } from "../core/router.js";
import { html, useState } from "../core/view.js";
import { Notice } from "../parts/basics.js";
import { Button, Check, Field } from "../parts/controls.js";
import { Confirm, openDialog } from "../parts/dialog.js";
import { awaitsResolution, explanation } from "./outcome.js";

const canResume = (job) =>
  job.status === "failed" && job.phase !== "rejected" && !job.content_removed && !job.compensation;
const canCancel = (job) => job.status === "running" && !job.compensation;

export const resume = (job, body) => post(path`/jobs/${job.action_id}/resume`, body);

/** Returns what became of the job, in words. */
async function cancel({ action_id, crew_id }, reason) {
  try {
    const job = await post(path`/jobs/${action_id}/cancel`, { action_id, crew_id, reason: reason.trim() || null });
    if (job.status === "running") return `${action_id} has stopped, and its effects are being undone`;
    if (job.status !== "cancelled") return `${action_id} had already ${job.status}`;
    return `Cancelled ${action_id}${job.uncertain_outcome ? ", with its outcome uncertain" : ""}`;
  } catch (error) {
    if (error.status === 504) return `${action_id} begins no new call, but has not stopped yet`;
    throw error;
  }
}

export const RESUME_WARNING = "Recorded work is replayed. Whatever was interrupted, or was never recorded, runs again.";

function Resume({ job }) {
  const [accept, setAccept] = useState(false);
  const act = async () => (await resume(job, { accept_changes: accept }), `Resumed ${job.action_id}`);
  return html`
    <${Confirm} title="Resume ${job.action_id}?" verb="Resume" act=${act}>
      ${job.error && html`<${Notice} tone="wait">${explanation(job)}<//>`}
      <p>${RESUME_WARNING}</p>
      ${
        job.error?.type === "ReplayDrift" &&
        html`<${Check} checked=${accept} onChange=${setAccept}>The code has changed on purpose: accept the changes<//>`
      }
    <//>
  `;
}

export const ResumeButton = ({ job, off }) => html`
  <${Button} kind=${awaitsResolution(job) ? "" : "primary"} off=${off || !canResume(job)}
    onClick=${() => openDialog(html`<${Resume} job=${job} />`)}>
    Resume
  <//>
`;

export const CANCEL_WARNING =
  "No new call begins, and a tool in flight gets a few seconds to finish. Effects that declare an undo are undone. " +
  "A cancelled job cannot be resumed.";

export function CancelButton({ job }) {
  const draft = `${job.state_id} cancel`;
  const dialog = html`
    <${Confirm} title="Cancel ${job.action_id}?" verb="Cancel job" danger drafts=${draft}
      act=${() => cancel(job, draftText(draft))}>
      <p>${CANCEL_WARNING}</p>
      <${Field} label="Reason (optional)" rows="2" maxlength="2048" draft=${draft} />
    <//>
  `;
  return html`<${Button} off=${!canCancel(job)} onClick=${() => openDialog(dialog)}>Cancel job<//>`;
}

/** The way out of the inbox for a job that nobody will resume. */
export function ArchiveButton({ job }) {
  const { action_id } = job;
  async function act() {
    await remove(path`/jobs/${action_id}`, { "X-AIP-Archive-Confirmation": asHeader(action_id) });
    if (route.get().section === "jobs") go("#/inbox");
    return `Archived ${action_id}`;
  }
  const dialog = html`
    <${Confirm} title="Archive ${action_id}?" verb="Archive" danger act=${act}>
      <p>It is deleted with its timeline, and never runs again. Its receipts and the audit trail stay.</p>
      ${job.undoable && html`<${Notice} tone="wait">Its effects stay as they are. To undo them, do that first.<//>`}
    <//>
  `;
  const off = job.phase !== "needs_review" && job.compensation?.status !== "incomplete";
  return may("operator") && html`<${Button} off=${off} onClick=${() => openDialog(dialog)}>Archive<//>`;
}

export function UndoButton({ job, off: closed }) {
  const again = job.compensation?.status === "incomplete";
  const act = async () => (await post(path`/jobs/${job.action_id}/undo`), `Undoing ${job.action_id}`);
  const dialog = html`
    <${Confirm} title="Undo the effects of ${job.action_id}?" verb="Undo" danger act=${act}>
      <p>
        ${
          again
            ? "The undos that did not succeed are tried again. Those that did are not repeated."
            : "Each effect that declares an undo is undone, the last one first. The job can then no longer be resumed."
        }
      </p>
    <//>
  `;
  const off = closed || (!again && !(job.undoable && job.status === "failed" && !job.compensation));
  return may("operator") && html`<${Button} off=${off} onClick=${() => openDialog(dialog)}>Undo<//>`;
}
