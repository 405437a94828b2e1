// What waits for me?

import { get, keepFresh, session } from "./api.js";
import { approvalCard, feedbackCard, questionsOf, receiptCard, reviewCard } from "./cards.js";
import { empty, errorSlot, h, show, sync } from "./dom.js";

const LIMIT = 100;
const SECTIONS = {
  approvals: ["Approvals", "approval_id", approvalCard],
  questions: ["Feedback", "request_id", feedbackCard],
  effects: ["Uncertain effects", "receipt_id", receiptCard],
  stopped: ["Stopped for review", "state_id", reviewCard],
};

export async function readInbox() {
  let more = false;
  async function read(name, query) {
    const page = await get(`/${name}`, { ...query, limit: LIMIT });
    more ||= Boolean(page.next_cursor);
    return page[name];
  }
  const [approvals, effects, stopped, ...waiting] = await Promise.all([
    session.may("operator", "approver") ? read("approvals") : [],
    session.may("operator") ? read("receipts", { status: "uncertain" }) : [],
    ...["needs_review", "awaiting_feedback", "awaiting_approval"].map((phase) => read("jobs", { phase })),
  ]);
  // A job that is stopped by a listed effect shows once that is resolved.
  const listed = new Set(effects.map(({ receipt_id }) => receipt_id));
  const clear = stopped.filter((job) => !job.uncertain_effects.some(({ receipt_id }) => listed.has(receipt_id)));
  const items = { approvals, questions: waiting.flat().flatMap(questionsOf), effects, stopped: clear };
  return { items, total: Object.values(items).flat().length, more };
}

export function inboxPage(signal) {
  const [errors, setError] = errorSlot();
  const foot = h("");
  const sections = Object.entries(SECTIONS).map(([name, [title, key, draw]]) => {
    const list = h(".stack");
    const element = h("section", { hidden: true, "aria-label": title }, h("h2", title), list);
    const update = (items) => {
      element.hidden = !items[name].length;
      sync(list, items[name], (item) => item[key], draw);
    };
    return { element, update };
  });
  async function refresh() {
    const { items, total, more } = await readInbox();
    sections.forEach(({ update }) => update(items));
    show(foot, (more || !total) && [more], () =>
      more
        ? h("p.quiet", `These are the newest ${LIMIT} of each kind. More will show as they are dealt with.`)
        : h(".panel", empty("Nothing waits for you", "Approvals, questions and uncertain effects arrive here.")),
    );
  }
  keepFresh(refresh, setError, signal);
  return h(
    ".narrow",
    h(".heading", h("h1", "Inbox")),
    errors,
    sections.map(({ element }) => element),
    foot,
  );
}
