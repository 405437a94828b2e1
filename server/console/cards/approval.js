// A request to approve one effect with one payload.

import { get, may, me, path, post } from "../core/api.js";
import { draftText } from "../core/drafts.js";
import { html, useState } from "../core/view.js";
import { Block, Facts } from "../parts/basics.js";
import { Button, Check, Field } from "../parts/controls.js";
import { Confirm, openDialog } from "../parts/dialog.js";
import { badge } from "../parts/states.js";
import { Card, needs, useFate } from "./card.js";

/** Who decided, and why. */
export function verdict({ status, approver, note, continued }) {
  if (status === "pending") return "Not decided yet.";
  const lapse = { expired: "It expired.", withdrawn: "It was withdrawn, as its job no longer waited for it." }[status];
  if (!approver) return lapse;
  const decision = `${status === "rejected" ? "Rejected" : "Approved"} by ${approver}${note ? `: “${note}”` : "."}`;
  return [decision, lapse, continued && "The job went on without it."].filter(Boolean).join(" ");
}

function Decide({ approval, approving, onDone }) {
  const { approval_id, action_id, name, payload, payload_hash } = approval;
  const [goOn, setGoOn] = useState(false);
  const [verb, draft] = [approving ? "Approve" : "Reject", `${approval_id} note`];
  async function act() {
    const body = { payload_hash, note: draftText(draft).trim() || null, ...(goOn && { continue: true }) };
    const url = path`/approvals/${approval_id}`;
    try {
      onDone(await post(`${url}/${verb.toLowerCase()}`, body));
    } catch (error) {
      const current = error.status === 409 && (await get(url));
      throw current && current.status !== "pending" ? new Error(`too late. ${verdict(current)}`) : error;
    }
    return `${approving ? "Approved" : "Rejected"} ${name}`;
  }
  const rejection = "It will not be called. The job ends and cannot be resumed, unless you let it go on.";
  return html`
    <${Confirm} title="${verb} ${name}?" verb=${verb} danger=${!approving} drafts=${draft} act=${act}>
      <p>${approving ? "It will be called once, with exactly this payload." : rejection}</p>
      <${Block} label="Job ${action_id}" value=${payload} />
      <${Field} label="Note (optional)" rows="2" maxlength="2048" draft=${draft} about=${{ title: name, action_id }} />
      ${
        !approving &&
        html`<${Check} checked=${goOn} onChange=${setGoOn}>Let the job go on, and tell it my note as the reason<//>`
      }
    <//>
  `;
}

export function ApprovalCard({ item, gone }) {
  const [decided, setDecided] = useState(null);
  const fate = useFate(item, gone, () => get(path`/approvals/${item.key}`));
  const approval = decided ?? fate ?? item.approval;
  const closed = approval.status !== "pending";
  const own = approval.started_by.includes(me().name);
  const decide = (approving) => () =>
    openDialog(html`<${Decide} approval=${approval} approving=${approving} onDone=${setDecided} />`);
  const hindrance = !may("approver")
    ? needs("approver")
    : own && "You started this job, so someone else must approve it.";
  const { step, task, agent, said } = item.purpose;
  return html`
    <${Card} item=${item} title=${approval.name} closed=${closed} status=${closed ? verdict(approval) : hindrance}
      badge=${badge(closed ? approval.status : "awaiting_approval")}
      actions=${
        may("approver") &&
        html`<${Button} kind="primary" off=${closed || own} onClick=${decide(true)}>Approve<//>
        <${Button} off=${closed} onClick=${decide(false)}>Reject<//>`
      }>
      <${Block} label="Exact payload" value=${approval.payload} />
      ${said && html`<${Block} label="What the model last said" prose text=${said} />`}
      <${Facts} of=${{
        Step: step,
        Task: task,
        Agent: agent,
        "Started by": approval.started_by.join(", "),
        "Operation id": html`<code>${approval.operation_id}</code>`,
      }} />
    <//>
  `;
}
