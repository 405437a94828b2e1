"""What an operator's commands ask for. Answers have the HTTP API's shapes, so a command never knows who gave them."""

from __future__ import annotations

import time
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol

from crewledger.flows.model.errors import Conflict
from crewledger.flows.model.views import approval_view, receipt_view
from crewledger.flows.service.access.audit_trail import trail
from crewledger.flows.service.inspection import inspect_job
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.listings import jobs_page, receipts_page
from crewledger.receipts.approvals import Verdict
from crewledger.receipts.receipt import Status
from crewledger.server.cli.display import say
from crewledger.server.cli.store import Store

Document = dict[str, Any]

_CANCEL_SECONDS = 15
_POLL_SECONDS = 0.05


class Client(Protocol):
    def inspect(self, job_id: str) -> Document: ...

    def list_jobs(
        self, *, status: str | None, phase: str | None, crew_id: str | None, cursor: str | None, limit: int
    ) -> Document: ...

    def list_receipts(self, *, status: Status | None, cursor: str | None, limit: int) -> Document: ...

    def receipt(self, receipt_id: str) -> Document: ...

    def cancel(self, job_id: str, reason: str | None) -> Document: ...

    def erase(self, job_id: str) -> Document: ...

    def prune(self, days: float) -> Document: ...

    def back_up(self, destination: Path) -> Document: ...

    def resolve(
        self, receipt_id: str, outcome: Literal["applied", "not_applied"], result: Any, note: str | None
    ) -> Document: ...

    def approvals(self, *, status: Any, action_id: str | None, cursor: str | None, limit: int) -> Document: ...

    def approval(self, approval_id: str) -> Document: ...

    def decide(
        self, approval_id: str, verdict: Verdict, payload_hash: str, note: str | None, approver: str | None
    ) -> Document: ...

    def set_paused(self, crew_id: str | None, *, paused: bool) -> Document: ...

    def audit(self, *, action_id: str | None, cursor: str | None, limit: int) -> Document: ...


class LocalClient:
    """Works on the store itself, and never makes one."""

    def __init__(self, store: Store) -> None:
        self.store = store

    @cached_property
    def jobs(self) -> Jobs:
        return self.store.open()

    def inspect(self, job_id: str) -> Document:
        jobs = self.store.open(wanted=job_id)
        return inspect_job(jobs, jobs.find(job_id)).model_dump(mode="json")

    def list_jobs(
        self, *, status: str | None, phase: str | None, crew_id: str | None, cursor: str | None, limit: int
    ) -> Document:
        if not self.store.exists():
            return {"jobs": [], "next_cursor": None}
        page = jobs_page(self.jobs, status=status, phase=phase, crew_id=crew_id, cursor=cursor, limit=limit)
        return page.model_dump(mode="json")

    def list_receipts(self, *, status: Status | None, cursor: str | None, limit: int) -> Document:
        if not self.store.exists():
            return {"receipts": [], "next_cursor": None}
        return receipts_page(self.jobs, status=status, cursor=cursor, limit=limit).model_dump(mode="json")

    def receipt(self, receipt_id: str) -> Document:
        return receipt_view(self.jobs.ledger.get(receipt_id.strip())).model_dump(mode="json")

    def cancel(self, job_id: str, reason: str | None) -> Document:
        action_id = self.jobs.request_stop(self.jobs.find(job_id).action_id, "cancel", reason).action_id
        patience = time.monotonic() + _CANCEL_SECONDS
        # Its owner ends the job. `recover` does that for one that has died.
        while (job := self.jobs.recover(action_id, auto_resume=False)).status == "running":
            if time.monotonic() > patience:
                raise Conflict(f"job {action_id!r} can begin no new call, but a tool is still running; ask again")
            time.sleep(_POLL_SECONDS)
        self.jobs.require_stopped(job)
        return job.view().model_dump(mode="json")

    def erase(self, job_id: str) -> Document:
        from crewledger.flows.service.maintenance.retention import erase

        return erase(self.jobs, job_id).model_dump(mode="json")

    def prune(self, days: float) -> Document:
        from crewledger.flows.service.maintenance.retention import prune_on_request

        return prune_on_request(self.jobs, days).model_dump(mode="json")

    def back_up(self, destination: Path) -> Document:
        from crewledger.flows.service.maintenance.backup import back_up

        return back_up(self.jobs, destination).model_dump(mode="json")

    def resolve(
        self, receipt_id: str, outcome: Literal["applied", "not_applied"], result: Any, note: str | None
    ) -> Document:
        return receipt_view(self.jobs.resolve(receipt_id.strip(), outcome, result, note)).model_dump(mode="json")

    def approvals(self, *, status: Any, action_id: str | None, cursor: str | None, limit: int) -> Document:
        return self.jobs.decisions.page(status=status, action_id=action_id, cursor=cursor, limit=limit).model_dump(
            mode="json"
        )

    def approval(self, approval_id: str) -> Document:
        return approval_view(self.jobs.decisions.get(approval_id.strip())).model_dump(mode="json")

    def decide(
        self, approval_id: str, verdict: Verdict, payload_hash: str, note: str | None, approver: str | None
    ) -> Document:
        approval = self.jobs.decisions.decide(approval_id.strip(), verdict, payload_hash, note, approver)
        return approval_view(approval).model_dump(mode="json")

    def set_paused(self, crew_id: str | None, *, paused: bool) -> Document:
        # A stop switch that was thrown in a mistyped folder must not look as if it held.
        pauses = self.jobs.pauses
        (pauses.pause if paused else pauses.unpause)(crew_id)
        if paused and crew_id is not None and not self.jobs.states.page(crew_id=crew_id.strip(), limit=1):
            say(f"No job of a crew {crew_id!r} is stored; check that the name is right.", err=True)
        return {"pauses": [pause.model_dump(mode="json") for pause in pauses.in_force()]}

    def audit(self, *, action_id: str | None, cursor: str | None, limit: int) -> Document:
        return trail(self.jobs, action_id=action_id, cursor=cursor, limit=limit).model_dump(mode="json")
