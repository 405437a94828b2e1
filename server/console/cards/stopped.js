// The cards of an uncertain effect, and of a job that has stopped for review.

import { get, maySteer, path } from "../core/api.js";
import { receiptUrl } from "../core/router.js";
import { html } from "../core/view.js";
import { ArchiveButton, ResumeButton } from "../job/actions.js";
import { explanation } from "../job/outcome.js";
import { Block, Facts } from "../parts/basics.js";
import { jobBadge, receiptBadge } from "../parts/states.js";
import { Card, needs, useFate } from "./card.js";
import { ResolveButtons, finding } from "./resolve.js";

export function EffectCard({ item, gone }) {
  const receipt = useFate(item, gone, () => get(path`/receipts/${item.key}`)) ?? item.receipt;
  return html`
    <${Card} item=${item} title=${receipt.name || "effect"} badge=${receiptBadge(receipt)} status=${finding(receipt)}
      closed=${receipt.status !== "uncertain"} actions=${html`<${ResolveButtons} receipt=${receipt} />`}>
      <${Block} label="Payload" value=${receipt.payload} />
      <${Facts} of=${{
        "Operation id": html`<a class="id" href=${receiptUrl(receipt.receipt_id)}>${receipt.operation_id}</a>`,
        Problem: item.receipt.error,
      }} />
    <//>
  `;
}

export function ReviewCard({ item, gone }) {
  const archived = (error) => (error.status === 404 ? { ...item.job, phase: "archived" } : Promise.reject(error));
  const job = useFate(item, gone, () => get(path`/jobs/${item.job.action_id}/brief`).catch(archived)) ?? item.job;
  const closed = job.phase !== "needs_review";
  const blocked = !item.can_act && "An operator must first resolve its uncertain effect.";
  return html`
    <${Card} item=${item} title=${item.job.error?.type ?? "Stopped"} closed=${closed}
      badge=${jobBadge(job)}
      status=${closed ? "It no longer needs a review." : maySteer() ? blocked : needs("caller or operator")}
      actions=${maySteer() && html`<${ResumeButton} job=${job} off=${closed} /><${ArchiveButton} job=${job} />`}>
      <p class="prose">${explanation(item.job)}</p>
    <//>
  `;
}
