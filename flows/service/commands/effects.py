"""Commands on receipts and approvals."""

from __future__ import annotations

from typing import Any, Literal

from typing_extensions import Unpack

from crewledger.flows.model.errors import Forbidden
from crewledger.flows.model.job_filter import ReceiptFilter, ReceiptKeywords
from crewledger.flows.model.principal import (
    APPROVAL_READERS,
    APPROVERS,
    OPERATORS,
    Principal,
    is_local,
)
from crewledger.flows.model.views import (
    ApprovalsPage,
    ApprovalView,
    ReceiptsPage,
    ReceiptView,
    approval_view,
    receipt_view,
)
from crewledger.flows.service.commands.base import Commands, command
from crewledger.flows.service.reports import listings
from crewledger.receipts import Receipt
from crewledger.receipts.approvals import ApprovalStatus, Verdict


class Effects(Commands):
    @command(OPERATORS)
    def receipts(
        self, who: Principal, *, cursor: str | None = None, limit: int = 50, **wanted: Unpack[ReceiptKeywords]
    ) -> ReceiptsPage:
        return listings.receipts_page(self._jobs, ReceiptFilter.of(wanted), crews=who.crews, cursor=cursor, limit=limit)

    @command(OPERATORS)
    def receipt(self, who: Principal, receipt_id: str) -> ReceiptView:
        self._require_own(who, receipt_id=receipt_id)
        return receipt_view(self._jobs.ledger.get(receipt_id))

    @command(OPERATORS)
    def resolve(
        self,
        who: Principal,
        receipt_id: str,
        outcome: Literal["applied", "not_applied"],
        result: Any = ...,
        note: str | None = None,
        *,
        correct: bool = False,
        check: bool = True,
    ) -> Receipt:
        """`correct` replaces an earlier resolution. Without `check`, the result need not fit the return annotation."""
        self._require_own(who, receipt_id=receipt_id)
        return self._jobs.resolve(receipt_id, outcome, result, note, correct=correct, check=check)

    @command(APPROVAL_READERS)
    def approvals(
        self,
        who: Principal,
        *,
        status: ApprovalStatus | Literal["all"] = "pending",
        action_id: str | None = None,
        cursor: str | None = None,
        limit: int = 50,
    ) -> ApprovalsPage:
        return self._jobs.decisions.page(
            status=status, action_id=action_id, crews=who.crews, cursor=cursor, limit=limit, viewer=who
        )

    @command(APPROVAL_READERS)
    def approval(self, who: Principal, approval_id: str) -> ApprovalView:
        self._require_own(who, approval_id=approval_id)
        return self._jobs.decisions.view(self._jobs.decisions.get(approval_id), who)

    @command(APPROVERS)
    def decide(
        self,
        who: Principal,
        approval_id: str,
        verdict: Verdict,
        payload_hash: str,
        note: str | None = None,
        approver: str | None = None,
        *,
        continued: bool = False,
    ) -> ApprovalView:
        """Only a principal who works on the store itself may name another `approver`."""
        self._require_own(who, approval_id=approval_id)
        if approver is not None and not is_local(who.name):
            raise Forbidden(f"{who.name!r} can decide only under its own name")
        decisions = self._jobs.decisions
        return approval_view(decisions.decide(approval_id, verdict, payload_hash, note, approver, continued=continued))
