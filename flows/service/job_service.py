"""Every command that a person or a program can give. `Runtime`, the command line and the routes only translate.

Each command takes the principal who gives it. It checks that principal's roles and crews and its own arguments, and
the audit trail names the principal for whatever the command changes.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Concatenate, Literal, ParamSpec, TypeVar

from crewledger.flows.model.errors import Conflict, Forbidden, InvalidRequest, UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.model.operation_inputs import require_valid
from crewledger.flows.model.phases import Phase, Status
from crewledger.flows.model.principal import (
    ANY_ROLE,
    APPROVAL_READERS,
    APPROVERS,
    CALLERS,
    CALLERS_AND_OPERATORS,
    OPERATORS,
    Principal,
    Role,
    acting_as,
    is_local,
)
from crewledger.flows.model.request import Request, checked_id, require_text
from crewledger.flows.model.views import (
    ApprovalsPage,
    ApprovalView,
    Job,
    JobsPage,
    ReceiptsPage,
    ReceiptView,
    approval_view,
    receipt_view,
)
from crewledger.flows.service import feedback, listings, recovery
from crewledger.flows.service.access.audit_trail import AuditPage, trail
from crewledger.flows.service.access.rules import Offer, require_own, require_own_states, require_role
from crewledger.flows.service.inspection import Inspection, inspect_job
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.maintenance import retention
from crewledger.flows.service.maintenance.backup import write_archive
from crewledger.flows.service.timeline import TimelineEntry, flow_state, timeline
from crewledger.flows.store import index
from crewledger.flows.store.events import StoredEvent
from crewledger.flows.store.pauses import Pause
from crewledger.receipts import Receipt
from crewledger.receipts.approvals import ApprovalStatus, Verdict
from crewledger.receipts.receipt import Status as ReceiptStatus
from crewledger.receipts.support.procedure import Procedure, blocking

P = ParamSpec("P")
R = TypeVar("R")
Command = Callable[Concatenate["JobService", Principal, P], R]


class NotYetStopped(Conflict):
    """A cancel has taken effect, but a tool of the job may still be running. Cancel again to wait longer."""

    def __init__(self, job: Job, why: str) -> None:
        super().__init__(f"job {job.action_id!r} can begin no new call, but {why}; ask again")
        self.job = job


def command(roles: tuple[Role, ...], *, all_crews: bool = False) -> Callable[[Command[P, R]], Command[P, R]]:
    """Any one of `roles` is enough. A command on `all_crews` is refused to a principal who is limited to some."""

    def declare(method: Command[P, R]) -> Command[P, R]:
        @functools.wraps(method)
        def checked(service: JobService, who: Principal, /, *args: P.args, **kwargs: P.kwargs) -> R:
            require_role(who, roles, all_crews=all_crews)
            with acting_as(who.name):
                return method(service, who, *args, **kwargs)

        return checked

    return declare


class JobService:
    """A `job_id` is an action id or a state id. Commands store their change; running a job is up to the caller."""

    def __init__(self, jobs: Jobs, offer: Offer | None = None) -> None:
        self._jobs, self.offer = jobs, offer or Offer()

    @command(CALLERS)
    def admit(self, who: Principal, request: Request) -> JobState:
        """Queue a job, or return the one that this same request started before."""
        require_valid(request.operation, request.input)
        self.offer.require_startable(who, request)
        require_own_states(self._jobs, who, request)
        self.offer.require_room(self._jobs, request.crew_id, request.action_id)
        return self._jobs.admit(request)

    @command(CALLERS_AND_OPERATORS)
    def resume(self, who: Principal, action_id: str, *, accept_changes: bool = False) -> JobState:
        if not isinstance(accept_changes, bool):
            raise InvalidRequest("accept_changes must be True or False")
        return self._jobs.resume(self._runnable(who, action_id).action_id, accept_changes=accept_changes)

    @command(CALLERS_AND_OPERATORS)
    def fork(
        self, who: Principal, source_id: str, action_id: str | None = None, from_step: str | None = None
    ) -> JobState:
        source = self._runnable(who, source_id)
        for name, value in (("action_id", action_id), ("from_step", from_step)):
            if value is not None:
                checked_id(value, name)
        self.offer.require_room(self._jobs, source.crew_id, action_id)
        return self._jobs.fork(source.action_id, action_id, from_step)

    @command(CALLERS_AND_OPERATORS)
    def answer(self, who: Principal, action_id: str, text: str, request_id: str | None = None) -> JobState:
        return feedback.give_feedback(self._jobs, self._runnable(who, action_id).action_id, request_id, text)

    @command(CALLERS_AND_OPERATORS)
    def cancel(
        self,
        who: Principal,
        action_id: str,
        reason: str | None,
        *,
        seconds: float,
        wait: Callable[[], object],
        on_requested: Callable[[], object] = lambda: None,
    ) -> Procedure[JobState]:
        """End a job for good, and return it once its work has stopped. After `seconds`, raise `NotYetStopped`.

        `wait` returns when the job may have changed. This is a procedure, so that a server waits without a thread.
        """
        give_up = time.monotonic() + seconds
        job = yield from blocking(partial(self._request_cancel, who, action_id, reason))
        on_requested()
        while job.status == "running":
            if time.monotonic() > give_up:
                raise NotYetStopped(job.view(), "a tool is still running")
            yield wait
            job = yield from blocking(partial(self._jobs.states.get, action_id))
        if job.uncertain_outcome and (yield from blocking(partial(recovery.may_still_act, self._jobs, job))):
            raise NotYetStopped(job.view(), "a silent node may still be running a tool")
        return job

    @command(OPERATORS)
    def resolve(
        self,
        who: Principal,
        receipt_id: str,
        outcome: Literal["applied", "not_applied"],
        result: Any = None,
        note: str | None = None,
    ) -> Receipt:
        self._require_own(who, receipt_id=receipt_id)
        return self._jobs.resolve(receipt_id, outcome, result, note)

    @command(APPROVERS)
    def decide(
        self,
        who: Principal,
        approval_id: str,
        verdict: Verdict,
        payload_hash: str,
        note: str | None = None,
        approver: str | None = None,
    ) -> ApprovalView:
        """Only a principal who works on the store itself may name another `approver`."""
        self._require_own(who, approval_id=approval_id)
        if approver is not None and not is_local(who.name):
            raise Forbidden(f"{who.name!r} can decide only under its own name")
        return approval_view(self._jobs.decisions.decide(approval_id, verdict, payload_hash, note, approver))

    @command(OPERATORS)
    def set_paused(self, who: Principal, crew_id: str | None, *, paused: bool) -> list[Pause]:
        """For one crew, or with None for all. A crew that is no longer offered can still be unpaused."""
        if crew_id is not None:
            (self.offer if paused else Offer()).require_crew(who, require_text(crew_id, "crew_id"))
        elif who.crews is not None:
            raise Forbidden(f"{who.name!r} is limited to some crews; name one of them as crew_id")
        (self._jobs.pauses.pause if paused else self._jobs.pauses.unpause)(crew_id)
        return self.pauses(who)

    @command(OPERATORS)
    def archive(self, who: Principal, action_id: str) -> None:
        self._require_own(who, action_id=action_id)
        self._jobs.states.archive(action_id)

    @command(OPERATORS)
    def erase(self, who: Principal, job_id: str) -> retention.Erased:
        self._require_own(who, action_id=job_id)
        return retention.erase(self._jobs, job_id)

    @command(OPERATORS, all_crews=True)
    def prune(self, who: Principal, days: float) -> retention.Pruned:
        return retention.prune_on_request(self._jobs, days)

    @command(ANY_ROLE)
    def get(self, who: Principal, action_id: str, *, to_continue: bool = False) -> JobState:
        """An archived job is unknown, or a conflict if the caller wants `to_continue` it."""
        self._require_own(who, action_id=action_id)
        return self._jobs.states.get(action_id, to_continue=to_continue)

    @command(ANY_ROLE)
    def find(self, who: Principal, job_id: str, *, to_continue: bool = False) -> JobState:
        """As `get`, by either id."""
        job_id = require_text(job_id, "a job's id").strip()
        if who.crews is not None:
            with suppress(UnknownId):
                return self.get(who, job_id, to_continue=to_continue)
            self._require_own(who, state_id=job_id)
        return self._jobs.find(job_id, to_continue=to_continue)

    @command(OPERATORS)
    def inspect(self, who: Principal, job: JobState) -> Inspection:
        self._require_own(who, action_id=job.action_id)
        return inspect_job(self._jobs, job)

    @command(OPERATORS)
    def timeline(self, who: Principal, action_id: str) -> list[TimelineEntry]:
        return timeline(self._jobs.records(self.get(who, action_id)))

    @command(CALLERS_AND_OPERATORS)
    def flow_state(self, who: Principal, state_id: str) -> tuple[JobState, Any]:
        """A job, and the state of the user's Flow in it."""
        self._require_own(who, state_id=state_id)
        job = self._jobs.states.by_state_id(state_id)
        return job, flow_state(self._jobs.records(job))

    @command(ANY_ROLE)
    def brief(self, who: Principal, action_id: str) -> JobState:
        """As `get`, without the output, which may be large."""
        self._require_own(who, action_id=action_id)
        return self._jobs.states.brief(action_id)

    @command(ANY_ROLE)
    def events(self, who: Principal, job: JobState, cursor: int, limit: int) -> list[StoredEvent]:
        self._require_own(who, action_id=job.action_id)
        return self._jobs.events(job, cursor, limit)

    @command(OPERATORS, all_crews=True)
    def back_up(self, who: Principal, state_dir: Path) -> IO[bytes]:
        return write_archive(self._jobs, state_dir)

    @command(ANY_ROLE)
    def jobs(
        self,
        who: Principal,
        *,
        status: Status | None = None,
        phase: Phase | None = None,
        crew_id: str | None = None,
        version: str | None = None,
        cursor: str | None = None,
        before: str | None = None,
        limit: int = 50,
    ) -> JobsPage:
        """Newest first. `before` names the last job of the previous page by either id, in place of a `cursor`."""
        if before is not None:
            cursor = index.entry(self._jobs.database, checked_id(before, "before"))["state_id"]
        return listings.jobs_page(
            self._jobs,
            status=status,
            phase=phase,
            crew_id=crew_id,
            version=version,
            crews=who.crews,
            cursor=cursor,
            limit=limit,
        )

    @command(OPERATORS)
    def receipts(
        self, who: Principal, *, status: ReceiptStatus | None = None, cursor: str | None = None, limit: int = 50
    ) -> ReceiptsPage:
        return listings.receipts_page(self._jobs, status=status, crews=who.crews, cursor=cursor, limit=limit)

    @command(OPERATORS)
    def receipt(self, who: Principal, receipt_id: str) -> ReceiptView:
        self._require_own(who, receipt_id=receipt_id)
        return receipt_view(self._jobs.ledger.get(receipt_id))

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
            status=status, action_id=action_id, crews=who.crews, cursor=cursor, limit=limit
        )

    @command(APPROVAL_READERS)
    def approval(self, who: Principal, approval_id: str) -> ApprovalView:
        self._require_own(who, approval_id=approval_id)
        return approval_view(self._jobs.decisions.get(approval_id))

    @command(ANY_ROLE)
    def pauses(self, who: Principal) -> list[Pause]:
        return [pause for pause in self._jobs.pauses.in_force() if pause.crew_id is None or who.reaches(pause.crew_id)]

    @command(OPERATORS)
    def audit(
        self, who: Principal, *, action_id: str | None = None, cursor: str | None = None, limit: int = 50
    ) -> AuditPage:
        return trail(self._jobs, action_id=action_id, crews=who.crews, cursor=cursor, limit=limit)

    def _require_own(self, who: Principal, **ids: str) -> None:
        require_own(self._jobs, who, **{kind: require_text(value, kind) for kind, value in ids.items()})

    def _runnable(self, who: Principal, action_id: str) -> JobState:
        self.offer.require_runnable(who, job := self.get(who, action_id, to_continue=True))
        return job

    def _request_cancel(self, who: Principal, action_id: str, reason: str | None) -> JobState:
        self._require_own(who, action_id=action_id)
        # A procedure's body runs after `command` has returned.
        with acting_as(who.name):
            return self._jobs.request_stop(action_id, "cancel", reason)
