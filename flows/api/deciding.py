"""What a job needs a person for: an answer, an approval, or the outcome of an uncertain effect."""

from __future__ import annotations

from typing import Any, Literal

from crewledger.flows.api.base import Base, given_cursor, given_id, require_flag
from crewledger.flows.api.endpoint import get, post
from crewledger.flows.model.views import ApprovalsPage, ApprovalView, Job, ReceiptView, receipt_view
from crewledger.flows.runner.async_methods import async_method
from crewledger.flows.service.feedback import only_question
from crewledger.receipts.approvals import ApprovalStatus, Verdict

ApprovalFilter = ApprovalStatus | Literal["all"]


class Deciding(Base):
    def feedback(
        self,
        job_id: str,
        feedback: str | None = None,
        *,
        option: str | None = None,
        request_id: str | None = None,
        wait: bool = True,
    ) -> Job:
        """Answer the job's question, and run it on. `request_id` is needed only when it has several.

        `option` picks one of the question's routes, and `feedback` is then a comment, which may be left out.
        """
        action_id = self._to_continue(job_id, require_flag(wait, "wait"))
        # The question is named before the answer is sent, so that a retry cannot answer the next one.
        asked = only_question(dict(self.get(action_id))) if request_id is None else request_id
        body = {"request_id": asked, "feedback": feedback, "option": option}
        job = self._ask(
            Job,
            lambda service, who: service.answer(who, action_id, feedback, asked, option).view(),
            post("jobs", action_id, "feedback", body=body, idempotent=True),
        )
        return self._go_on(job, wait)

    def approvals(
        self, job_id: str | None = None, *, status: ApprovalFilter = "pending", limit: int = 1000
    ) -> list[ApprovalView]:
        """The approvals of one job or of all, newest first, each with the payload that it is for."""
        action_id = None if job_id is None else self.get(job_id).action_id
        return self.approvals_page(action_id, status=status, limit=limit).approvals

    def approvals_page(
        self,
        action_id: str | None = None,
        *,
        status: ApprovalFilter = "pending",
        cursor: str | None = None,
        limit: int = 50,
    ) -> ApprovalsPage:
        """As `approvals`, with the cursor of the next page."""
        action_id = None if action_id is None else given_id(action_id, "action_id")
        cursor = given_cursor(cursor)
        return self._ask(
            ApprovalsPage,
            lambda service, who: service.approvals(who, status=status, action_id=action_id, cursor=cursor, limit=limit),
            get("approvals", status=status, action_id=action_id, cursor=cursor, limit=limit),
        )

    def approval(self, approval_id: str) -> ApprovalView:
        approval_id = given_id(approval_id, "approval_id")
        return self._ask(
            ApprovalView, lambda service, who: service.approval(who, approval_id), get("approvals", approval_id)
        )

    def approve(
        self,
        approval_id: str,
        payload_hash: str,
        *,
        approver: str | None = None,
        note: str | None = None,
        wait: bool = True,
    ) -> Job:
        """Let an effect happen once with the payload that has this hash, and run its job on."""
        return self._decide(approval_id, "approved", payload_hash, note, approver, wait)

    def reject(
        self,
        approval_id: str,
        payload_hash: str,
        *,
        approver: str | None = None,
        note: str | None = None,
        continue_: bool = False,
        wait: bool = True,
    ) -> Job:
        """Refuse an effect, and so end its job. With `continue_`, the call raises `Rejected` and the job goes on."""
        continued = require_flag(continue_, "continue_")
        return self._decide(approval_id, "rejected", payload_hash, note, approver, wait, continued)

    def resolve(
        self,
        receipt_id: str,
        outcome: Literal["applied", "not_applied"],
        result: Any = ...,
        note: str | None = None,
        *,
        correct: bool = False,
        check: bool = True,
    ) -> ReceiptView:
        """Record what a person found out about an uncertain effect. `correct` replaces an earlier resolution.

        The result must fit the effect's return annotation, unless `check` is false.
        """
        receipt_id = given_id(receipt_id, "receipt_id")
        options = {"correct": require_flag(correct, "correct"), "check": require_flag(check, "check")}
        given = {} if result is ... else {"result": result}
        return self._ask(
            ReceiptView,
            lambda service, who: receipt_view(service.resolve(who, receipt_id, outcome, result, note, **options)),
            post("receipts", receipt_id, "resolve", body={"outcome": outcome, "note": note, **given, **options}),
        )

    feedback_async = async_method(feedback)
    approvals_async = async_method(approvals)
    approvals_page_async = async_method(approvals_page)
    approval_async = async_method(approval)
    approve_async = async_method(approve)
    reject_async = async_method(reject)
    resolve_async = async_method(resolve)

    def _decide(
        self,
        approval_id: str,
        verdict: Verdict,
        payload_hash: str,
        note: str | None,
        approver: str | None,
        wait: bool,
        continued: bool = False,
    ) -> Job:
        approval_id, verb = given_id(approval_id, "approval_id"), "approve" if verdict == "approved" else "reject"
        require_flag(wait, "wait")
        if approver is not None:
            self._require_approver(approver)
        body = {"payload_hash": payload_hash, "note": note, **({"continue": True} if continued else {})}
        approval = self._ask(
            ApprovalView,
            lambda service, who: service.decide(
                who, approval_id, verdict, payload_hash, note, approver, continued=continued
            ),
            post("approvals", approval_id, verb, body=body),
        )
        return self._go_on(self.get(approval.action_id), wait)
