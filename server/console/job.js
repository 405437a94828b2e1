// One job: what it waits for, what it has done, and what it is saying now.

import { events, get, keepFresh, path, post, session } from "./api.js";
import { approvalCard, archiveButton, feedbackCard, questionsOf, receiptCard, resumeButton } from "./cards.js";
import { confirm, count, empty, errorSlot, facts, h, jobBadge, jobUrl, json, labelled } from "./dom.js";
import { sentence, show, sync, time } from "./dom.js";
import { took } from "./jobs.js";
import { drawTimeline } from "./timeline.js";

const MOST_CHARACTERS = 200_000;

function cancelButton({ action_id, crew_id }) {
  const body = [
    h("p", "No new call begins. A tool in flight gets a few seconds to finish. A cancelled job cannot be resumed."),
    labelled("Reason (optional)", h("input", { name: "reason", maxlength: 2048 })),
  ];
  async function act({ reason }) {
    const job = await post(path`/jobs/${action_id}/cancel`, { action_id, crew_id, reason: reason || null });
    return job.status === "cancelled" ? `Cancelled ${action_id}` : `The job had already ${job.status}`;
  }
  const onclick = () => confirm({ title: "Cancel this job?", body, verb: "Cancel job", danger: true, act });
  return h("button", { onclick }, "Cancel job");
}

function forkButton({ action_id }, steps) {
  const option = (step) => h("option", { value: step }, `Redo from ${step}`);
  const body = () => [
    h(
      "p",
      "A fork is a new job that keeps this one's work. From a step on, effects without a business key happen anew.",
    ),
    labelled("Work to keep", h("select", { name: "step" }, h("option", "All of it"), steps().map(option))),
    labelled("New action id (optional)", h("input", { name: "id", maxlength: 256 })),
  ];
  async function act({ step, id }) {
    const from_step = steps().includes(step) ? step : null;
    const fork = await post(path`/jobs/${action_id}/fork`, { action_id: id.trim() || null, from_step });
    location.hash = jobUrl(fork.action_id);
    return `Forked ${action_id}`;
  }
  return h("button", { onclick: () => confirm({ title: "Fork this job?", body: body(), verb: "Fork", act }) }, "Fork");
}

function heading(job, steps) {
  const buttons =
    job.status === "running"
      ? cancelButton(job)
      : !job.content_removed && [
          archiveButton(job),
          forkButton(job, steps),
          job.status === "failed" && job.phase !== "rejected" && resumeButton(job),
        ];
  const allowed = session.may("caller", "operator");
  return h(".heading", h(".title", h("h1.id", job.action_id), jobBadge(job)), h(".actions", allowed && buttons));
}

function summary([job, saved]) {
  const tone = job.phase === "needs_review" ? "wait" : "bad";
  return h(
    ".stack",
    h(
      ".panel.summary",
      facts({
        Crew: job.operation === "run" ? job.crew_id : `${job.crew_id} (${job.operation})`,
        Created: time(job.created_at),
        Took: took(job),
        Attempts: String(job.attempt),
        Tokens: count(job.usage.total_tokens),
        "Saved by replay": saved > 0 && `${count(saved)} tokens`,
        "Forked from": job.forked_from && h("a.id", { href: jobUrl(job.forked_from) }, job.forked_from),
        "State id": h("code.quiet", job.state_id),
      }),
    ),
    job.error && h(`p.notice.${tone}`, h("strong", job.error.type), sentence(job.error.message)),
    job.cancel_reason && h("p.notice", h("strong", "Cancelled"), job.cancel_reason),
    job.content_removed && h("p.notice", `The content of this job was ${job.content_removed}. It never runs again.`),
  );
}

/** The models' text as it arrives: one block for each call, and only the newest of a very long job. */
function transcript() {
  const element = h(".transcript", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Model text" });
  const calls = new Map();
  function add({ event, data }) {
    for (const id of data.discard ?? []) calls.get(id)?.parentNode.remove();
    if (event !== "chunk" || !data.content) return;
    if (!calls.has(data.call_id)) {
      calls.set(data.call_id, h("p.prose"));
      const speaker = [data.agent_role, data.task_name].filter(Boolean).join(" · ") || "Model";
      element.append(h(".block", h("h4", speaker), calls.get(data.call_id)));
    }
    calls.get(data.call_id).append(data.content);
  }
  function trim() {
    while (element.textContent.length > MOST_CHARACTERS && element.childElementCount > 1) element.firstChild.remove();
  }
  function take(batch) {
    const atEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 40;
    batch.forEach(add);
    trim();
    if (atEnd) element.scrollTop = element.scrollHeight;
  }
  return { element, take };
}

export function jobPage(id, signal) {
  const [errors, setError] = errorSlot();
  const [head, about, output, waits, rows] = [h(""), h(""), h(""), h(".stack"), h(".rows")];
  const text = transcript();
  const legend = h(".legend", h("span", "Call"), h("span"), h("span.number", "Tokens"), h("span.number", "Took"));
  const history = session.may("operator") ? [legend, rows] : h(".empty", "The timeline needs the operator role.");
  const work = h(
    ".columns",
    { hidden: true },
    h("section", { "aria-label": "Timeline" }, h("h2", "Timeline"), h(".panel.scrolls", history)),
    h("", h("section", h("h2", "Model text"), h(".panel", text.element)), output),
  );
  let [job, timeline, cursor, following] = [null, [], 0, false];
  const steps = () => [...new Set(timeline.filter(({ kind }) => ["step", "task"].includes(kind)).map((e) => e.name))];

  async function follow() {
    following = true;
    try {
      for await (const batch of events(id, cursor, signal)) {
        cursor += batch.length;
        text.take(batch);
        if (batch.some(({ event }) => event !== "chunk")) refreshSoon();
      }
    } catch {
      // The next refresh reports the fault, and follows again from the cursor.
    }
    following = false;
  }

  async function waitingCards() {
    const gated = job.phase === "awaiting_approval" && session.may("operator", "approver");
    const { approvals } = gated ? await get("/approvals", { action_id: id }) : { approvals: [] };
    const doubts = session.may("operator") ? job.uncertain_effects.slice(0, 20) : [];
    const receipts = await Promise.all(doubts.map(({ receipt_id }) => get(path`/receipts/${receipt_id}`)));
    return [...approvals, ...questionsOf(job), ...receipts];
  }

  async function notFound() {
    const state = await get(path`/flows/${id}`).catch(() => null);
    if (state) return signal.aborted || location.replace(jobUrl(state.action_id));
    show(about, id, () => h(".panel", empty("No such job", `No job that you may see has the id “${id}”.`)));
    [head, waits].forEach((part) => show(part, null));
    work.hidden = true;
  }

  async function refresh() {
    try {
      job = await get(path`/jobs/${id}`);
    } catch (error) {
      if (error.status === 404) return notFound();
      throw error;
    }
    if (!following && (job.status === "running" || cursor < job.event_count)) follow();
    if (session.may("operator") && (job.phase === "executing" || rows.dataset.at !== String(job.event_count))) {
      ({ timeline } = await get(path`/jobs/${id}/timeline`));
      rows.dataset.at = job.event_count;
    }
    const saved = timeline.reduce((sum, entry) => sum + ((entry.replayed && entry.usage.total_tokens) || 0), 0);
    show(head, [job.status, job.phase, job.content_removed], () => heading(job, steps));
    show(about, [{ ...job, output: null, event_count: 0 }, saved], summary);
    drawTimeline(rows, timeline, job);
    show(output, job.output && job.finished_at, () => {
      const { raw } = job.output;
      return h("section", h("h2", "Output"), h(".panel.output", raw ? h("p.prose", raw) : json(job.output)));
    });
    work.hidden = Boolean(job.content_removed);
    const key = (item) => item.request_id ?? item.receipt_id ?? item.approval_id;
    const draw = (item) => (item.request_id ? feedbackCard : item.receipt_id ? receiptCard : approvalCard)(item);
    sync(waits, await waitingCards(), key, draw);
  }
  const refreshSoon = keepFresh(refresh, setError, signal);

  return [h("a.back", { href: "#/jobs" }, "Jobs"), head, errors, h(".stack", about, waits), work];
}
