"""What an operator's commands ask for. Answers have the HTTP API's shapes, so a command never knows who gave them."""

from __future__ import annotations

import time
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol

from pydantic import BaseModel

from crewledger.flows.model.principal import local_principal
from crewledger.flows.model.views import receipt_view
from crewledger.flows.service.job_service import JobService
from crewledger.flows.service.jobs import Jobs
from crewledger.receipts.approvals import Verdict
from crewledger.receipts.receipt import Status
from crewledger.receipts.support.procedure import drive
from crewledger.server.cli.display import say
from crewledger.server.cli.store import Store

Document = dict[str, Any]

_CANCEL_SECONDS = 15
_POLL_SECONDS = 0.05


class Client(Protocol):
    def inspect(self, job_id: str) -> Document: ...

    def list_jobs(
        self,
        *,
        status: str | None,
        phase: str | None,
        crew_id: str | None,
        version: str | None,
        cursor: str | None,
        limit: int,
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
        self.store, self._who = store, local_principal()

    @cached_property
    def jobs(self) -> Jobs:
        return self.store.open()

    @cached_property
    def _service(self) -> JobService:
        return JobService(self.jobs)

    def inspect(self, job_id: str) -> Document:
        service = JobService(self.store.open(wanted=job_id))
        return _document(service.inspect(self._who, service.find(self._who, job_id)))

    def list_jobs(self, **filters: Any) -> Document:
        if not self.store.exists():
            return {"jobs": [], "next_cursor": None}
        return _document(self._service.jobs(self._who, **filters))

    def list_receipts(self, **filters: Any) -> Document:
        if not self.store.exists():
            return {"receipts": [], "next_cursor": None}
        return _document(self._service.receipts(self._who, **filters))

    def receipt(self, receipt_id: str) -> Document:
        return _document(self._service.receipt(self._who, receipt_id.strip()))

    def cancel(self, job_id: str, reason: str | None) -> Document:
        action_id = self._service.find(self._who, job_id).action_id

        def wait() -> None:
            # Its owner ends the job. `recover` does that for an owner that has died.
            if self.jobs.recover(action_id, auto_resume=False).status == "running":
                time.sleep(_POLL_SECONDS)

        job = drive(self._service.cancel(self._who, action_id, reason, seconds=_CANCEL_SECONDS, wait=wait))
        return _document(job.view())

    def erase(self, job_id: str) -> Document:
        return _document(self._service.erase(self._who, job_id))

    def prune(self, days: float) -> Document:
        return _document(self._service.prune(self._who, days))

    def back_up(self, destination: Path) -> Document:
        from crewledger.flows.service.maintenance.backup import back_up

        return _document(back_up(self.jobs, destination))

    def resolve(
        self, receipt_id: str, outcome: Literal["applied", "not_applied"], result: Any, note: str | None
    ) -> Document:
        return _document(receipt_view(self._service.resolve(self._who, receipt_id.strip(), outcome, result, note)))

    def approvals(self, **filters: Any) -> Document:
        return _document(self._service.approvals(self._who, **filters))

    def approval(self, approval_id: str) -> Document:
        return _document(self._service.approval(self._who, approval_id.strip()))

    def decide(
        self, approval_id: str, verdict: Verdict, payload_hash: str, note: str | None, approver: str | None
    ) -> Document:
        return _document(self._service.decide(self._who, approval_id.strip(), verdict, payload_hash, note, approver))

    def set_paused(self, crew_id: str | None, *, paused: bool) -> Document:
        pauses = self._service.set_paused(self._who, crew_id, paused=paused)
        # Pausing a mistyped crew must not look as if it had stopped anything.
        if paused and crew_id is not None and not self.list_jobs(crew_id=crew_id.strip(), limit=1)["jobs"]:
            say(f"No job of a crew {crew_id!r} is stored; check that the name is right.", err=True)
        return {"pauses": list(map(_document, pauses))}

    def audit(self, **filters: Any) -> Document:
        return _document(self._service.audit(self._who, **filters))


def _document(answer: BaseModel) -> Document:
    return answer.model_dump(mode="json")
