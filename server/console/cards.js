// The things that wait for a person, each with the decision that it needs. The server checks every role again.

import { archive, parseExactly, path, post, session } from "./api.js";
import { badge, confirm, errorSlot, facts, h, jobUrl, json, labelled, sentence, time, toast } from "./dom.js";

const jobLink = (id, text = id) => h("a.id", { href: jobUrl(id) }, text);
const noteField = () => labelled("Note (optional)", h("input", { name: "note", maxlength: 2048, autocomplete: "off" }));
const needs = (role) => h("p.quiet", `This needs a token with the ${role} role.`);
const block = (label, value) => h(".block", h("h4", label), json(value));

const card = (state, title, about, ...body) =>
  h("article.panel.card", h("header", badge(state), h("h3", title), h("span.quiet", about)), body);

export function approvalCard(approval) {
  const { approval_id, name, payload, payload_hash } = approval;
  const decide = (verb, consequence, done) => () =>
    confirm({
      title: `${verb} ${name}?`,
      body: [h("p", consequence), json(payload), noteField()],
      verb,
      danger: verb === "Reject",
      act: async ({ note }) => {
        await post(path`/approvals/${approval_id}/${verb.toLowerCase()}`, { payload_hash, note: note || null });
        return `${done} ${name}`;
      },
    });
  const approve = decide("Approve", "It will be called once, with exactly this payload.", "Approved");
  const reject = decide("Reject", "It will not be called. The job ends, and cannot be resumed.", "Rejected");
  const own = approval.started_by.includes(session.who.name);
  const buttons = h(
    ".actions",
    h("button.primary", { onclick: approve, disabled: own }, "Approve"),
    h("button", { onclick: reject }, "Reject"),
    own && h("span.quiet", "You started this job, so someone else must approve it."),
  );
  return card(
    "awaiting_approval",
    name,
    ["asked ", time(approval.created_at)],
    block("Exact payload", payload),
    facts({
      Job: jobLink(approval.action_id),
      Crew: approval.crew_id,
      "Started by": approval.started_by.join(", "),
      Expires: time(approval.expires_at),
      "Payload hash": h("code", { title: payload_hash }, payload_hash.slice(0, 16)),
    }),
    session.may("approver") ? buttons : needs("approver"),
  );
}

export function feedbackCard({ action_id, request_id, step, task_name, message, output, options }) {
  const [errors, setError] = errorSlot();
  async function answer(feedback) {
    try {
      await post(path`/jobs/${action_id}/feedback`, { request_id, feedback });
      toast("Feedback sent");
    } catch (error) {
      setError(error);
    }
  }
  const text = h("textarea", { rows: 2, required: true });
  const choice = (label, value) => h("button", { type: "button", onclick: () => answer(value) }, label);
  const onsubmit = (event) => {
    event.preventDefault();
    answer(text.value);
  };
  const choices =
    options?.map((option) => choice(option, option)) ?? (output !== null && choice("Accept as it is", ""));
  const form = h(
    "form",
    { onsubmit },
    labelled("Your feedback", text),
    errors,
    h(".actions", h("button.primary", "Send feedback"), choices && h("span.quiet", "or"), choices),
  );
  return card(
    "awaiting_feedback",
    task_name || step || "Question",
    jobLink(action_id),
    h("p.prose", message),
    output && h("blockquote.prose", output),
    session.may("caller", "operator") ? form : needs("caller or operator"),
  );
}

function parsed(result) {
  try {
    return parseExactly(result);
  } catch {
    return result || null;
  }
}

export function receiptCard(receipt) {
  const { receipt_id, name, status, payload } = receipt;
  const resolve = (outcome, title, consequence) => () =>
    confirm({
      title,
      body: [
        h("p", consequence),
        json(payload),
        outcome === "applied" && labelled("What it returned (text or JSON)", h("input", { name: "result" })),
        noteField(),
      ],
      verb: "Resolve",
      act: async ({ result = "", note }) => {
        await post(path`/receipts/${receipt_id}/resolve`, { outcome, result: parsed(result), note: note || null });
        return `Resolved ${name}`;
      },
    });
  const happened = resolve("applied", `${name} happened`, "It is never performed again. A resume gets this result.");
  const didNot = resolve("not_applied", `${name} did not happen`, "A resume may perform it, so be sure.");
  return card(
    status,
    name || "effect",
    time(receipt.updated_at),
    status === "uncertain" && h("p", "This may or may not have happened. Check the outside system, then say which."),
    payload !== null && block("Payload", payload),
    receipt.result !== null && block("Result", receipt.result),
    facts({
      Job: receipt.state_id && jobLink(receipt.state_id, receipt.action_id ?? "Open"),
      "Operation id": h("code", receipt.operation_id),
      Receipt: h("code", receipt_id),
      Problem: receipt.error,
      Note: receipt.note,
    }),
    status === "uncertain" &&
      h(
        ".actions",
        h("button", { onclick: happened }, "It happened"),
        h("button", { onclick: didNot }, "It did not happen"),
      ),
  );
}

export function resumeButton({ action_id, error }) {
  const act = async () => (await post(path`/jobs/${action_id}/resume`)) && `Resumed ${action_id}`;
  const body = [
    error && h("p.notice.wait", sentence(error.message)),
    h("p", "Recorded work is replayed. Whatever was interrupted, or was never recorded, runs again."),
  ];
  return h(
    "button.primary",
    { onclick: () => confirm({ title: "Resume this job?", body, verb: "Resume", act }) },
    "Resume",
  );
}

/** The way out of the inbox for a job that nobody will resume. */
export function archiveButton({ action_id, phase }) {
  if (phase !== "needs_review" || !session.may("operator")) return null;
  const body = h("p", "It is deleted with its timeline, and never runs again. Its receipts and the audit trail stay.");
  async function act() {
    await archive(action_id);
    location.hash = "#/inbox";
    return `Archived ${action_id}`;
  }
  const onclick = () => confirm({ title: "Give up on this job?", body, verb: "Archive", danger: true, act });
  return h("button", { onclick }, "Archive");
}

export const reviewCard = (job) =>
  card(
    "needs_review",
    jobLink(job.action_id),
    ["stopped ", time(job.finished_at)],
    h("p", sentence(job.error.message)),
    session.may("caller", "operator") && h(".actions", resumeButton(job), archiveButton(job)),
  );

export const questionsOf = (job) =>
  job.waiting_for.filter(({ kind }) => kind === "feedback").map((entry) => ({ ...entry, action_id: job.action_id }));
