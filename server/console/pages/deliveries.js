// Which webhooks have not arrived?

import { get, post } from "../core/api.js";
import { plural } from "../core/format.js";
import { useLive } from "../core/live.js";
import { useTitle } from "../core/router.js";
import { html } from "../core/view.js";
import { Empty, Pending, jobLink, time } from "../parts/basics.js";
import { Button } from "../parts/controls.js";
import { Confirm, openDialog } from "../parts/dialog.js";
import { Pager, Table, Tabs } from "../parts/listing.js";
import { badge } from "../parts/states.js";

const TABS = [
  ["All", {}],
  ["Failed", { status: "failed" }],
  ["Still trying", { status: "pending" }],
];
const COLUMNS = [
  ["Event", "lead"],
  ["State", "state"],
  ["Receiver", "wide"],
  ["Next try", "number"],
  ["Action", "action"],
];

export const deliveryBadge = ({ status }) =>
  status === "failed" ? badge("failed") : badge("pending", "Still trying", "wait");

function askToResend(title, which) {
  const act = async () => `Queued ${plural((await post("/deliveries/resend", which)).resent, "webhook")}`;
  openDialog(html`
    <${Confirm} title=${title} verb="Send again" act=${act}>
      <p>Each is sent under the id that it had, so a receiver can tell a repeat.</p>
    <//>
  `);
}

const cells = (delivery, gone) => [
  html`<strong>${delivery.type}</strong><div>${jobLink(delivery.action_id)}</div>`,
  gone ? badge("closed", "Left this list") : deliveryBadge(delivery),
  html`<code class="clipped">${delivery.receiver}</code>
    <div class="clipped quiet" title=${delivery.error}>
      Tried ${plural(delivery.attempts, "time")}${delivery.error && `: ${delivery.error}`}
    </div>`,
  gone || !delivery.next_attempt_at ? "–" : time(delivery.next_attempt_at),
  html`<${Button} kind="small" data-stop off=${gone}
    onClick=${() => askToResend(`Send this ${delivery.type} again?`, { delivery_id: delivery.delivery_id })}>
    Send again
  <//>`,
];

export function DeliveriesPage({ query }) {
  useTitle("Webhooks");
  const [key, { action_id }] = [JSON.stringify(query), query];
  const { data, error } = useLive(() => get("/deliveries", query), key, { every: 3000 });
  const resendAll = () =>
    askToResend(`Send every failed webhook${action_id ? ` of ${action_id}` : ""} again?`, { action_id });
  const empty = html`<${Empty} title="Nothing is undelivered">A webhook shows here until it has arrived.<//>`;
  return html`
    <div class="heading">
      <h1>Webhooks${action_id && ` of ${action_id}`}</h1>
      <${Button} onClick=${resendAll}>Send all failed again<//>
    </div>
    <${Tabs} label="State" tabs=${TABS} />
    ${
      data
        ? html`<${Table} key=${key} name="deliveries" columns=${COLUMNS} items=${data.deliveries} cells=${cells}
          empty=${empty}
            keyOf=${(delivery) => delivery.delivery_id} />
          <${Pager} next=${data.next_cursor} />`
        : html`<${Pending} error=${error} />`
    }
  `;
}
