// One row of a timeline, and what it shows when it is opened.

import { get, path } from "../core/api.js";
import { count, duration, fullTime, sentence } from "../core/format.js";
import { useLive } from "../core/live.js";
import { receiptUrl } from "../core/router.js";
import { html } from "../core/view.js";
import { Block, Facts, Pending, tag } from "../parts/basics.js";
import { stateName } from "../parts/states.js";
import { ForkButton } from "./fork.js";
import { began, ended, isOpenEnded } from "./tree.js";

const ACTIVE = ["executing", "cancelling", "compensating"];
const isForkable = (row) => row.id >= 0 && !["note", "undo"].includes(row.kind);

/** A job that is stopping still runs the calls that it had begun. */
function progress(row, job) {
  if (job.status !== "running") return tag("unfinished", "wait");
  const running = ACTIVE.includes(job.phase) && !["wait", "feedback"].includes(row.kind);
  return running ? tag("running", "busy") : tag("waiting", "wait");
}

function marks(row, job) {
  // The ledger knows better than the journal how an effect that did not return has turned out.
  const outcome = row.status !== "returned" && row.status !== "superseded" && row.outcome !== "pending" && row.outcome;
  return [
    row.replayed && tag("replayed", "good"),
    row.recovered && tag("recovered", "good"),
    row.error_type && tag(row.error_type, "bad"),
    row.status === "superseded" && tag(row.kind === "step" && !row.error_type ? "entered again" : "tried again"),
    outcome
      ? tag(stateName(outcome).toLowerCase(), outcome === "uncertain" ? "wait" : "")
      : isOpenEnded(row) && progress(row, job),
  ];
}

function Details({ row, job }) {
  // An effect that only the ledger knows of has no entry, and its receipt stands in for one.
  const read = async () =>
    row.id < 0
      ? { arguments: (await get(path`/receipts/${row.receipt_id}`)).payload, result: null }
      : get(path`/jobs/${job.action_id}/timeline/entry`, { id: row.id });
  const { data, error } = useLive(read, row.id, { every: 0, when: `${row.status} ${row.outcome} ${job.phase}` });
  if (!data) return html`<div class="more"><${Pending} error=${error} /></div>`;
  return html`
    <div class="more stack tight">
      ${data.arguments !== null && html`<${Block} label="Arguments" value=${data.arguments} />`}
      ${data.result !== null && html`<${Block} label="Result" value=${data.result} />`}
      ${data.error?.text && html`<${Block} label="Error" text=${data.error.text} />`}
      ${data.error?.traceback && html`<${Block} label="Traceback" text=${data.error.traceback} />`}
      <${Facts} of=${{
        Began: fullTime(row.started_at),
        Attempt: String(row.attempt || "inherited"),
        Tokens: row.tokens && count(row.tokens),
        Contact: data.contact,
        "To recover by itself": data.remedy && sentence(data.remedy),
        Receipt: row.receipt_id && html`<a class="id" href=${receiptUrl(row.receipt_id)}>${row.receipt_id}</a>`,
      }} />
      ${isForkable(row) && html`<div><${ForkButton} job=${job} row=${row} /></div>`}
    </div>
  `;
}

/** `inside` is the number of rows that it holds, which `onFold` shows or hides. */
export function Row({ row, job, depth, place, inside, unfolded, onFold, open, onOpen }) {
  const span = { "--from": place(began(row)), "--to": isOpenEnded(row) ? 1 : place(ended(row)) };
  return html`
    <li class="entry" data-kind=${row.kind} data-status=${row.status}>
      <div class="line" style=${{ "--depth": Math.min(depth, 6) }}>
        ${
          inside > 0
            ? html`<button class="fold" aria-expanded=${unfolded} aria-label="Calls in ${row.name}"
              onClick=${onFold} />`
            : html`<span class="fold" />`
        }
        <button class="row" data-stop aria-expanded=${open} onClick=${onOpen}>
          <span class="what">
            <span class="kind">${row.kind}</span> <span class="name">${row.name}</span>
            ${inside > 0 && !unfolded && tag(`${count(inside)} inside`)}${marks(row, job)}
          </span>
          <span class="track"><span class="span" style=${span} /></span>
          <span class="number tokens">${row.tokens > 0 && count(row.tokens)}</span>
          <span class="number">${row.seconds !== null && duration(row.seconds)}</span>
        </button>
      </div>
      ${open && html`<${Details} row=${row} job=${job} />`}
    </li>
  `;
}
