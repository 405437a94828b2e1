"""Listing and deciding approvals, and delivering each outcome to the job that waits for it.

An outcome is written in the ledger first, marked undelivered, and the job is changed after. `catch_up` finishes that
after a crash between the two, or when the job was still executing, and it notices expiry.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, get_args

from crewledger.flows.engine.recovery import uncertainty
from crewledger.flows.engine.scopes.scope import current_scope
from crewledger.flows.model.errors import Conflict, InvalidRequest, UnknownId
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.phases import OWNED
from crewledger.flows.model.principal import SYSTEM, Principal, checked_name, current_actor
from crewledger.flows.model.request import MAX_NOTE_LENGTH, checked_note, require_one_of
from crewledger.flows.model.views import ApprovalsPage, ApprovalView, approval_error, approval_view, moment
from crewledger.flows.service import recovery
from crewledger.flows.store import index, waits
from crewledger.flows.store.paging import read_page
from crewledger.flows.store.stores import Stores
from crewledger.receipts import StoreError
from crewledger.receipts.approvals import Approval, ApprovalStatus, Verdict
from crewledger.receipts.db.database import Transaction

_ALL = 1_000_000


class Decisions:
    def __init__(self, stores: Stores) -> None:
        self._stores, self._states, self._approvals = stores, stores.states, stores.ledger.approvals

    def page(
        self,
        *,
        status: ApprovalStatus | Literal["all"] = "pending",
        action_id: str | None = None,
        crews: tuple[str, ...] | None = None,
        cursor: str | None = None,
        limit: int = 50,
        viewer: Principal | None = None,
    ) -> ApprovalsPage:
        """Newest first. A pending approval whose job has ended is withdrawn, and so not listed as pending."""
        require_one_of(status, (*get_args(ApprovalStatus), "all"), "status")
        self.catch_up()
        try:
            state_id = None if action_id is None else self._states.get(action_id).id
        except UnknownId:
            return ApprovalsPage(approvals=[], next_cursor=None)
        wanted = None if status == "all" else status
        while True:
            page, next_cursor = read_page(
                lambda count: self._approvals.page(
                    status=wanted, state_id=state_id, crews=crews, before=cursor or None, limit=count
                ),
                limit,
                lambda approval: approval.approval_id,
            )
            if not [approval for approval in page if self._withdraw_if_job_ended(approval)]:
                return ApprovalsPage(approvals=[self.view(each, viewer) for each in page], next_cursor=next_cursor)

    def view(self, approval: Approval, viewer: Principal | None) -> ApprovalView:
        """With the time that is really left, which its job's deadline may cut short, and what the viewer may do."""
        view = approval_view(approval)
        if approval.status == "pending":
            if (job := index.at_work(self._stores.database, approval.state_id)) and job["deadline"]:
                view.expires_at = moment(min(approval.expires_at, job["deadline"]))
            if viewer and "approver" in viewer.roles:
                view.may_reject, view.may_approve = True, viewer.name not in approval.started_by
        return view

    def get(self, approval_id: str) -> Approval:
        approval = self._approvals.get(approval_id)
        return self._approvals.get(approval_id) if self._withdraw_if_job_ended(approval) else approval

    def decide(
        self,
        approval_id: str,
        verdict: Verdict,
        payload_hash: str,
        note: str | None = None,
        by: str | None = None,
        *,
        continued: bool = False,
    ) -> Approval:
        """Approve or reject as `by`, or as the current actor. After a `continued` rejection the job goes on."""
        if current_scope.get() is not None:
            raise Conflict("an approval cannot be decided from inside a job")
        if not isinstance(payload_hash, str):
            raise InvalidRequest("payload_hash must be the text that the approval shows")
        if not isinstance(continued, bool) or (continued and verdict != "rejected"):
            raise InvalidRequest("continue is true or false, and only a rejection takes it")
        checked_note(note, "a note", MAX_NOTE_LENGTH)
        approver = current_actor() if by is None else checked_name(by)
        approval = self._approvals.decide(
            self.get(approval_id).approval_id,
            verdict,
            approver=approver,
            payload_hash=payload_hash,
            note=note,
            continued=continued,
        )
        # The decision stands even if the job cannot be written just now.
        with suppress(StoreError):
            self._deliver(approval)
        return approval

    def catch_up(self) -> list[JobState]:
        """Deliver the outcomes that have not reached their jobs, and notice expiry. Returns the jobs that changed."""
        changed = []
        for approval in self._approvals.unspent(expired_by=time.time()):
            with suppress(StoreError):
                self._approvals.lapse(approval, "withdrawn" if self._job_has_ended(approval) else "expired", SYSTEM)
        for approval in self._approvals.undelivered():
            # One job that cannot be read must not hold up the others.
            with suppress(StoreError):
                changed.append(self._deliver(approval))
        return [job for job in changed if job]

    def withdraw_all(self, job: JobState) -> None:
        """Withdraw the pending approvals of a job that has ended."""
        for approval in self._approvals.page(status="pending", state_id=job.id, limit=_ALL):
            self._approvals.lapse(approval, "withdrawn", SYSTEM)

    def _deliver(self, approval: Approval) -> JobState | None:
        changed = False

        def apply(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
            nonlocal changed
            events = _apply_outcome(job, transaction, approval)
            changed = events is not None
            return events

        job = self._job(approval)
        if job and job.compensation:
            job = None
        if job and job.owner and job.phase not in OWNED and _ends(job, approval):
            job, changed = self._end_held(job, approval), True
        elif job and job.status == "running" and job.phase not in OWNED:
            job = recovery.after_wait(self._stores, self._states.change(job.action_id, "decide", apply))
        # An attempt may have looked at the approval before it was decided, and be about to wait for it.
        if job and job.phase in OWNED and not changed:
            return None
        if job and (job.phase == "rejected" or job.compensation):
            self.withdraw_all(job)
        self._approvals.mark_delivered(approval)
        return job if changed else None

    def _end_held(self, seen: JobState, approval: Approval) -> JobState:
        """Take a job from the attempt that holds it. The ledger is fenced first, so its list of effects is final."""
        self._stores.ledger.raise_fence(seen.id, seen.fence + 1)
        effects = uncertainty.listed(uncertainty.uncertain(self._stores.ledger.of_job(seen.id)))

        def end(job: JobState, _: Transaction) -> Sequence[Event] | None:
            if (job.fence, job.status) != (seen.fence, "running"):
                return None
            job.fence, job.uncertain_effects = job.fence + 1, effects
            return [job.fail(approval_error(approval), "rejected")]

        return self._states.change(seen.action_id, "decide", end)

    def _withdraw_if_job_ended(self, approval: Approval) -> bool:
        if ended := approval.status == "pending" and self._job_has_ended(approval):
            self._approvals.lapse(approval, "withdrawn", SYSTEM)
        return ended

    def _job_has_ended(self, approval: Approval) -> bool:
        return not index.at_work(self._stores.database, approval.state_id)

    def _job(self, approval: Approval) -> JobState | None:
        try:
            return self._states.by_state_id(approval.state_id)
        except UnknownId:
            return None


def _apply_outcome(job: JobState, transaction: Transaction, approval: Approval) -> Sequence[Event] | None:
    if job.status != "running" or job.phase in OWNED or job.compensation:
        return None
    # A job that still waits for a withdrawn approval asks anew.
    if approval.status in ("approved", "withdrawn") or approval.continued:
        return waits.settle(job, transaction, approval.approval_id, approval.status)
    return [job.fail(approval_error(approval), "rejected")] if _ends(job, approval) and not job.owner else None


def _ends(job: JobState, approval: Approval) -> bool:
    waited_for = job.wait(approval.approval_id)
    if approval.status == "rejected":
        return not approval.continued
    return approval.status == "expired" and waited_for is not None
