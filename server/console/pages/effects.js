// Did that payment go out?

import { get, path } from "../core/api.js";
import { fullTime, json } from "../core/format.js";
import { useLive } from "../core/live.js";
import { pageUrl, receiptUrl, useTitle } from "../core/router.js";
import { html } from "../core/view.js";
import { verdict } from "../cards/approval.js";
import { ResolveButtons, finding } from "../cards/resolve.js";
import { Block, Empty, Facts, Notice, Pending, jobLink, time } from "../parts/basics.js";
import { AlsoFound, Filters } from "../parts/filters.js";
import { Pager, Table, Tabs } from "../parts/listing.js";
import { receiptBadge, stateName } from "../parts/states.js";

const STATUSES = ["uncertain", "pending", "applied", "not_applied"];
const COLUMNS = [
  ["Effect", "lead"],
  ["Outcome", "state"],
  ["Payload", "wide"],
  ["Job", "job"],
  ["When", "number"],
];

const cells = (receipt) => [
  html`<a class="id" data-stop href=${receiptUrl(receipt.receipt_id)}>${receipt.name || "effect"}</a>`,
  receiptBadge(receipt),
  html`<code class="clipped">${receipt.payload === null ? "–" : json(receipt.payload, 0).slice(0, 300)}</code>`,
  jobLink(receipt.action_id),
  time(receipt.updated_at),
];

export function EffectsPage({ query }) {
  useTitle("Effects");
  const key = JSON.stringify(query);
  const { data, error } = useLive(() => get("/receipts", query), key, { every: query.search ? 10_000 : 2000 });
  const empty = Object.keys(query).length
    ? html`<${Empty} title="Nothing matches">Try one word or id, or fewer filters. Erased content is not searched.<//>`
    : html`<${Empty} title="No effects yet">Each one gets a receipt here before it is performed.<//>`;
  return html`
    <div class="heading"><h1>Effects</h1></div>
    <${Filters} hint="Part of an id, a payload or a result" others=${{ action_id: "Job" }} />
    <${Tabs} label="Outcome" tabs=${[["All", {}], ...STATUSES.map((status) => [stateName(status), { status }])]} />
    ${query.search && html`<${AlsoFound} section="jobs" list="jobs" noun="job" />`}
    ${
      data
        ? html`<${Table} key=${key} name="effects" columns=${COLUMNS} items=${data.receipts} cells=${cells}
          empty=${empty}
            keyOf=${(receipt) => receipt.receipt_id} />
          <${Pager} next=${data.next_cursor} />`
        : html`<${Pending} error=${error} />`
    }
  `;
}

async function readReceipt(id) {
  const receipt = await get(path`/receipts/${id}`);
  return { receipt, approval: receipt.approval_id && (await get(path`/approvals/${receipt.approval_id}`)) };
}

function Receipt({ receipt, approval }) {
  const tone = { uncertain: "wait", applied: receipt.undone ? "" : "good" }[receipt.status];
  return html`
    <div class="heading">
      <div class="title"><h1>${receipt.name || "effect"}</h1>${receiptBadge(receipt)}</div>
      ${
        (receipt.status === "uncertain" || receipt.resolved_by) &&
        html`<div class="actions"><${ResolveButtons} receipt=${receipt} /></div>`
      }
    </div>
    <${Notice} tone=${tone}>${finding(receipt)}<//>
    <div class="panel padded stack">
      <${Block} label="Payload" value=${receipt.payload} />
      ${receipt.status === "applied" && html`<${Block} label="Result" value=${receipt.result} />`}
      <${Facts} of=${{
        Job: jobLink(receipt.action_id),
        Crew: receipt.crew_id,
        Began: receipt.created_at && fullTime(receipt.created_at),
        "Last changed": receipt.updated_at && fullTime(receipt.updated_at),
        Approval: approval && verdict(approval),
        Undoes: receipt.undoes && html`<a class="id" href=${receiptUrl(receipt.undoes)}>${receipt.undoes}</a>`,
        "Its error": receipt.error,
        "Operation id": html`<code>${receipt.operation_id}</code>`,
        Receipt: html`<code>${receipt.receipt_id}</code>`,
      }} />
    </div>
  `;
}

export function ReceiptPage({ id }) {
  const { data, error } = useLive(() => readReceipt(id), id, { every: 3000 });
  useTitle(data?.receipt.name || "Effect");
  const unknown = html`
    <h1>No such receipt</h1>
    <p>No effect has exactly the id “${id}”.</p>
    <p><a href=${pageUrl("effects", { search: id })}>Search for it</a></p>
  `;
  return html`
    <div class="narrow stack">
      <a class="back" href="#/effects">Effects</a>
      ${data ? html`<${Receipt} ...${data} />` : error?.status === 404 ? unknown : html`<${Pending} error=${error} />`}
    </div>
  `;
}
