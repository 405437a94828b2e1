// The name and the colour of each state of a job, an effect, an approval and a delivery.

import { words } from "../core/format.js";
import { html } from "../core/view.js";
import { tag } from "./basics.js";

const STATES = {
  queued: ["Queued", "idle"],
  executing: ["Running", "busy"],
  cancelling: ["Stopping", "busy"],
  compensating: ["Undoing", "busy"],
  waiting: ["Waiting", "idle"],
  awaiting_approval: ["Needs approval", "wait"],
  awaiting_feedback: ["Needs feedback", "wait"],
  needs_review: ["Needs review", "wait"],
  completed: ["Completed", "good"],
  failed: ["Failed", "bad"],
  cancelled: ["Cancelled", "idle"],
  rejected: ["Rejected", "bad"],
  applied: ["Happened", "good"],
  not_applied: ["Did not happen", "idle"],
  uncertain: ["Uncertain", "wait"],
  pending: ["In flight", "busy"],
  undone: ["Undone", "idle"],
  approved: ["Approved", "good"],
  expired: ["Expired", "bad"],
  withdrawn: ["Withdrawn", "idle"],
  archived: ["Archived", "idle"],
  closed: ["Closed", "idle"],
};
const WAITS = { timer: "Sleeping", signal: "Awaits signal", jobs: "Awaits children", retry: "Will retry" };

export const stateName = (state) => STATES[state]?.[0] ?? words(state);
export const badge = (state, text = stateName(state), tone = STATES[state]?.[1] ?? "idle") =>
  html`<span class="badge ${tone}">${text}</span>`;

export const stateOf = (job) => (job.phase === "done" ? job.status : job.phase);

/** A job that ended with something in doubt never looks as if it had ended cleanly. */
export function jobBadge(job) {
  const state = stateOf(job);
  const doubt = job.uncertain_outcome || job.uncertain_effects.length > 0;
  if (job.status !== "running" && state !== "needs_review" && doubt)
    return badge(state, `${stateName(state)}, uncertain`, "wait");
  return badge(state, (state === "waiting" && WAITS[job.waiting_for[0]?.kind]) || stateName(state));
}

export const jobMarks = (job) => [
  job.compensation?.status === "incomplete" && tag("undo incomplete", "bad"),
  job.compensation?.status === "done" && tag("undone"),
];

export const receiptBadge = (receipt) => badge(receipt.undone ? "undone" : receipt.status);
