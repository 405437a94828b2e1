"""Durable jobs in this process, without a server."""

from __future__ import annotations

import asyncio
import builtins
import os
import time
import uuid
from collections.abc import Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Literal

from typing_extensions import Self

from crewledger.flows.engine.attempt import Attempt
from crewledger.flows.engine.scopes.boundary import Observer
from crewledger.flows.engine.scopes.control import GRACE_SECONDS, TAKEN
from crewledger.flows.model.errors import InvalidRequest
from crewledger.flows.model.job import JobState
from crewledger.flows.model.operation_inputs import require_valid
from crewledger.flows.model.phases import OWNED, Phase, Status
from crewledger.flows.model.request import Request, checked_id, checked_input
from crewledger.flows.model.views import ApprovalView, Job
from crewledger.flows.registry.entries import Registry
from crewledger.flows.runner.async_methods import raise_if_cancelled, twin
from crewledger.flows.runner.attempts import Attempts
from crewledger.flows.service.feedback import give_feedback
from crewledger.flows.service.inspection import Inspection, inspect_job
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.listings import jobs_page
from crewledger.flows.store import index
from crewledger.flows.store.directory import DEFAULT_NAME
from crewledger.receipts import Receipt
from crewledger.receipts.approvals import ApprovalStatus, Verdict
from crewledger.receipts.db.database import is_url

MAX_TIMEOUT_MS = 365 * 24 * 3600 * 1000
#: How many jobs a `Runtime` keeps waiting in memory, unless it is told otherwise.
MAX_HELD_JOBS = 100
_POLL_SECONDS = 0.05


class Runtime:
    """Runs the crews and Flows of `registry` against a state directory or a postgresql:// URL, which processes share.

    A `job_id` is an action id or a state id. Each method has a twin for event loops, such as `start_async`.
    Ctrl-C, or cancelling a twin's task, stops the job before its next call and leaves it ready to resume.
    """

    def __init__(
        self,
        registry: Mapping[str, Any] | Registry,
        state_dir: str | os.PathLike[str] | Jobs = DEFAULT_NAME,
        *,
        training_dir: str | os.PathLike[str] | None = None,
        observer: Observer | None = None,
        max_held_jobs: int = MAX_HELD_JOBS,
    ) -> None:
        if type(max_held_jobs) is not int or max_held_jobs < 0:
            raise InvalidRequest(f"max_held_jobs must be a whole number of at least 0, not {max_held_jobs!r}")
        self._registry = registry if isinstance(registry, Registry) else Registry(registry, training_dir)
        if isinstance(state_dir, Jobs):
            self._jobs = state_dir
        else:
            self._jobs = Jobs.connect(str(state_dir)) if is_url(state_dir) else Jobs.open(Path(state_dir).expanduser())
        self._observer = observer
        self._attempts = Attempts(max_held_jobs)

    def start(
        self,
        crew_id: str,
        inputs: dict[str, Any] | None = None,
        *,
        action_id: str | None = None,
        timeout_ms: int | None = None,
        operation: str = "run",
    ) -> Job:
        """Run a job until it ends or waits for a person. `inputs` is the operation's input, as over HTTP.

        The same action id and inputs give the same job again. If that was cut short by a crash, it is recovered.
        """
        self._registry.entry(crew_id := _trimmed(crew_id, "crew_id"))
        if timeout_ms is not None and (type(timeout_ms) is not int or not 0 < timeout_ms <= MAX_TIMEOUT_MS):
            raise InvalidRequest(f"timeout_ms must be a whole number from 1 to {MAX_TIMEOUT_MS}, not {timeout_ms!r}")
        action_id = f"act_{uuid.uuid4().hex}" if action_id is None else _trimmed(action_id, "action_id")
        inputs = checked_input({} if inputs is None else inputs)
        require_valid(operation, inputs)
        request = Request(crew_id, action_id, inputs, operation, timeout_ms=timeout_ms)
        return self._see_through(self._jobs.admit(request))

    def resume(self, job_id: str) -> Job:
        """Go on with an interrupted or failed job. A step that was cut short is entered again."""
        return self._see_through(self._jobs.resume(self._at_rest(job_id).action_id))

    def recover(self, job_id: str) -> Job:
        """Do as a server does after a crash: go on if nothing can repeat, and otherwise stop for review."""
        return self._see_through(self._runnable(job_id))

    def fork(self, job_id: str, *, action_id: str | None = None, from_step: str | None = None) -> Job:
        """Run a new lineage that keeps the job's work before `from_step`, or all of it."""
        action_id = None if action_id is None else _trimmed(action_id, "action_id")
        from_step = None if from_step is None else _trimmed(from_step, "from_step")
        return self._see_through(self._jobs.fork(self._at_rest(job_id).action_id, action_id, from_step))

    def feedback(self, job_id: str, feedback: str, *, request_id: str | None = None) -> Job:
        """Answer the job's question, and run it on. `request_id` is needed only when it has several."""
        return self._see_through(give_feedback(self._jobs, self._runnable(job_id).action_id, request_id, feedback))

    def cancel(self, job_id: str, reason: str | None = None) -> Job:
        """End a job for good, whichever process runs it. Returns once its work has stopped."""
        job = self._jobs.request_stop(self._find(job_id).action_id, "cancel", reason)
        ended = self._see_through(job)
        self._jobs.require_stopped(self._find(job.action_id))
        return ended

    def inspect(self, job_id: str) -> Inspection:
        """The job with its timeline, its Flow's state and its receipts. Changes nothing."""
        return inspect_job(self._jobs, self._find(job_id))

    def list(
        self,
        *,
        status: Status | None = None,
        phase: Phase | None = None,
        crew_id: str | None = None,
        before: str | None = None,
        limit: int = 50,
    ) -> builtins.list[Job]:
        """Jobs, newest first and without their outputs. `before` is the last job of the previous page."""
        crew_id = None if crew_id is None else _trimmed(crew_id, "crew_id")
        cursor = (
            None
            if before is None or before == ""
            else index.entry(self._jobs.database, _trimmed(before, "before"))["state_id"]
        )
        return jobs_page(self._jobs, status=status, phase=phase, crew_id=crew_id, cursor=cursor, limit=limit).jobs

    def resolve(
        self, receipt_id: str, outcome: Literal["applied", "not_applied"], result: Any = None, note: str | None = None
    ) -> Receipt:
        """Record what a person found out about an uncertain effect."""
        if not isinstance(receipt_id, str):
            raise InvalidRequest(f"a receipt is named by its id, not by a {type(receipt_id).__name__}")
        return self._jobs.resolve(receipt_id.strip(), outcome, result, note)

    def approvals(
        self, job_id: str | None = None, *, status: ApprovalStatus | Literal["all"] = "pending", limit: int = 1000
    ) -> builtins.list[ApprovalView]:
        """The approvals of one job or of all, newest first, each with the payload that it is for."""
        action_id = None if job_id is None else self._find(job_id).action_id
        return self._jobs.decisions.page(status=status, action_id=action_id, limit=limit).approvals

    def approve(
        self, approval_id: str, payload_hash: str, *, approver: str | None = None, note: str | None = None
    ) -> Job:
        """Let an effect happen once with the payload that has this hash, and run its job on."""
        return self._decide(approval_id, "approved", payload_hash, note, approver)

    def reject(
        self, approval_id: str, payload_hash: str, *, approver: str | None = None, note: str | None = None
    ) -> Job:
        """Refuse an effect, and so end its job for good."""
        return self._decide(approval_id, "rejected", payload_hash, note, approver)

    def pause(self, crew_id: str | None = None) -> None:
        """Hold the queue of one crew or of all, in every process. `start` then returns its job still queued."""
        if crew_id is not None:
            self._registry.entry(crew_id := _trimmed(crew_id, "crew_id"))
        self._jobs.pauses.pause(crew_id)

    def unpause(self, crew_id: str | None = None) -> None:
        """Lift one crew's own pause, or every pause. `resume` runs a job that was held."""
        self._jobs.pauses.unpause(crew_id)

    def close(self) -> None:
        """Jobs that wait in this process leave it. They go on waiting, and are recovered as after a crash."""
        self._attempts.close()
        self._jobs.close()

    start_async = twin(start)
    resume_async = twin(resume)
    recover_async = twin(recover)
    fork_async = twin(fork)
    feedback_async = twin(feedback)
    cancel_async = twin(cancel)
    inspect_async = twin(inspect)
    list_async = twin(list)
    resolve_async = twin(resolve)
    approvals_async = twin(approvals)
    approve_async = twin(approve)
    reject_async = twin(reject)
    pause_async = twin(pause)
    unpause_async = twin(unpause)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _find(self, job_id: str, *, to_continue: bool = False) -> JobState:
        if not isinstance(job_id, str):
            raise InvalidRequest(f"a job is named by its action id or state id, not by a {type(job_id).__name__}")
        return self._jobs.find(job_id, to_continue=to_continue)

    def _runnable(self, job_id: str) -> JobState:
        job = self._find(job_id, to_continue=True)
        self._registry.entry(job.crew_id)
        return job

    def _decide(
        self, approval_id: str, verdict: Verdict, payload_hash: str, note: str | None, approver: str | None
    ) -> Job:
        approval_id = _trimmed(approval_id, "approval_id")
        approval = self._jobs.decisions.decide(approval_id, verdict, payload_hash, note, approver)
        job = self._jobs.states.get(approval.action_id)
        return self._see_through(job) if job.crew_id in self._registry.entries else job.view()

    def _at_rest(self, job_id: str) -> JobState:
        """The job, failed if the attempt that had it is over."""
        action_id = self._runnable(job_id).action_id
        while (job := self._jobs.recover(action_id, auto_resume=False)).phase == "cancelling":
            raise_if_cancelled()
            time.sleep(_POLL_SECONDS)
        return job

    def _see_through(self, job: JobState) -> Job:
        """Run the job, or watch whichever thread or process does, until it ends, waits or is held by a pause."""
        while True:
            if job.overdue():
                self._jobs.request_stop(job.action_id, "timeout")
            self._jobs.settle_all_due_waits()
            job = self._jobs.recover(job.action_id, auto_resume=True)
            if job.phase == "queued" and not self._jobs.pauses.holds(job.crew_id):
                self._attempt(job.action_id)
            elif job.phase in OWNED and (ours := self._attempts.that_waited(job.owner)):
                self._watch(*ours)
            elif job.phase in OWNED:
                raise_if_cancelled()
                time.sleep(_POLL_SECONDS)
            else:
                return job.view()

    def _attempt(self, action_id: str) -> None:
        attempts = self._attempts
        attempt = Attempt(self._jobs, action_id, observer=self._observer, on_held=attempts.make_room)
        self._watch(attempt, attempts.start(attempt, self._registry))

    def _watch(self, attempt: Attempt, ended: Future[None]) -> None:
        """Return when the attempt has ended, or waits in place."""
        action_id = attempt.action_id
        attempt.waiter.nudge()
        try:
            while not wait([ended], _POLL_SECONDS).done:
                raise_if_cancelled()
                if not attempt.claimed:
                    continue
                job = self._jobs.request_stop(action_id, "timeout")
                if job.held and not attempt.control.halt:
                    return
                # A thread cannot be killed, so a tool in flight is waited for however long it takes.
                if job.phase == "cancelling" and self._abandon(attempt, _POLL_SECONDS):
                    return
        except (KeyboardInterrupt, SystemExit, asyncio.CancelledError):
            self._jobs.request_stop(action_id, "interrupt")
            self._abandon(attempt, GRACE_SECONDS)
            raise
        ended.result()

    def _abandon(self, attempt: Attempt, patience: float) -> bool:
        """Stop the work of a fenced job. If only model calls are left, end the job without them."""
        attempt.control.stop(TAKEN)
        if abandoned := attempt.control.wait_until_stopped(patience) == "abandoned":
            self._jobs.finish_stop(attempt.action_id, cut_off=False, owner=attempt.owner)
        return abandoned


def _trimmed(value: str, name: str) -> str:
    return checked_id(value.strip() if isinstance(value, str) else value, name)
