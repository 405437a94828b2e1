// The cards of an uncertain effect, of a job that has stopped for review, and of one that could not be undone.

import { get, may, maySteer, path } from "../core/api.js";
import { receiptUrl } from "../core/router.js";
import { html } from "../core/view.js";
import { ArchiveButton, ResumeButton, UndoButton } from "../job/actions.js";
import { explanation, headline } from "../job/outcome.js";
import { Block, Facts } from "../parts/basics.js";
import { badge, jobBadge, receiptBadge } from "../parts/states.js";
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

function useJob(item, gone) {
  const archived = (error) =>
    error.status === 404 ? { ...item.job, phase: "archived", compensation: null } : Promise.reject(error);
  return useFate(item, gone, () => get(path`/jobs/${item.job.action_id}/brief`).catch(archived)) ?? item.job;
}

export function UndoCard({ item, gone }) {
  const job = useJob(item, gone);
  const status = job.compensation?.status;
  const closed = status !== "incomplete" || job.attempt !== item.job.attempt;
  const standing = item.job.compensation?.undos.filter((undo) => undo.status !== "undone") ?? [];
  const outcome = { done: "Its effects have been undone.", incomplete: "The next try failed too." }[status];
  return html`
    <${Card} item=${item} title="Effects that were not undone" closed=${closed}
      badge=${status === "done" ? badge("undone") : closed ? jobBadge(job) : badge("failed", "Undo incomplete")}
      status=${closed ? outcome : !may("operator") && needs("operator")}
      actions=${html`<${UndoButton} job=${job} off=${closed} /><${ArchiveButton} job=${job} />`}>
      <p class="prose">These still stand: ${[...new Set(standing.map(({ name }) => name))].join(", ")}.</p>
    <//>
  `;
}

export function ReviewCard({ item, gone }) {
  const job = useJob(item, gone);
  const closed = job.phase !== "needs_review" || job.attempt !== item.job.attempt;
  const blocked = !item.can_act && "An operator must first resolve its uncertain effect.";
  return html`
    <${Card} item=${item} title=${item.job.error ? headline(item.job) : "Stopped"} closed=${closed}
      badge=${jobBadge(job)}
      status=${closed ? "It no longer needs a review." : maySteer() ? blocked : needs("caller or operator")}
      actions=${maySteer() && html`<${ResumeButton} job=${job} off=${closed} /><${ArchiveButton} job=${job} />`}>
      <p class="prose">${explanation(item.job)}</p>
    <//>
  `;
}
