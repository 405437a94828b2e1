"""Durable jobs in this process, without a server."""

from __future__ import annotations

import asyncio
import builtins
import os
import uuid
from collections.abc import Mapping
from math import inf
from pathlib import Path
from typing import Any, Literal

from typing_extensions import Self, Unpack

from crewledger.flows.engine.scopes.boundary import Observer
from crewledger.flows.model.errors import InvalidRequest
from crewledger.flows.model.job import JobState
from crewledger.flows.model.phases import Phase, Status
from crewledger.flows.model.principal import local_principal
from crewledger.flows.model.request import Request, trimmed_id
from crewledger.flows.model.start_options import StartKeywords, StartOptions
from crewledger.flows.model.views import ApprovalView, Job
from crewledger.flows.registry.entries import Registry
from crewledger.flows.runner.async_methods import async_method
from crewledger.flows.runner.local import LocalRunner
from crewledger.flows.service.inspection import Inspection
from crewledger.flows.service.job_service import JobService
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.store.directory import DEFAULT_NAME
from crewledger.receipts import Receipt
from crewledger.receipts.approvals import ApprovalStatus, Verdict
from crewledger.receipts.db.database import is_url
from crewledger.receipts.support.procedure import drive

#: How many jobs a `Runtime` keeps waiting in memory, unless it is told otherwise.
MAX_HELD_JOBS = 100


class Runtime:
    """Runs the crews and Flows of `registry` against a state directory or a postgresql:// URL, which processes share.

    A `job_id` is an action id or a state id. Each method has an async form for event loops, such as `start_async`.
    Ctrl-C, or cancelling the task of an async method, stops the job before its next call and leaves it ready to resume.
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
        self._service = JobService(self._jobs)
        self._runner = LocalRunner(self._jobs, self._registry, observer, max_held_jobs)

    def start(
        self,
        crew_id: str,
        inputs: dict[str, Any] | None = None,
        *,
        action_id: str | None = None,
        timeout_ms: int | None = None,
        operation: str = "run",
        **options: Unpack[StartKeywords],
    ) -> Job:
        """Run a job until it ends or waits for a person. `inputs` is the operation's input, as over HTTP.

        The same action id and inputs give the same job again. If that was cut short by a crash, it is recovered.
        """
        self._registry.entry(crew_id := trimmed_id(crew_id, "crew_id"))
        action_id = f"act_{uuid.uuid4().hex}" if action_id is None else trimmed_id(action_id, "action_id")
        inputs = {} if inputs is None else inputs
        request = Request(
            crew_id, action_id, inputs, operation, timeout_ms=timeout_ms, options=StartOptions.of(options)
        )
        return self._runner.run(self._service.admit(local_principal(), request))

    def resume(self, job_id: str, *, accept_changes: bool = False) -> Job:
        """Go on with an interrupted or failed job. A step that was cut short is entered again.

        With `accept_changes` it goes on with code that differs from its journal, and keeps what it has done.
        """
        job = self._runner.at_rest(self._runnable(job_id))
        return self._runner.run(self._service.resume(local_principal(), job.action_id, accept_changes=accept_changes))

    def recover(self, job_id: str) -> Job:
        """Do as a server does after a crash: go on if nothing can repeat, and otherwise stop for review."""
        return self._runner.run(self._runnable(job_id))

    def fork(self, job_id: str, *, action_id: str | None = None, from_step: str | None = None) -> Job:
        """Run a new job that keeps the job's work before `from_step`, or all of it."""
        action_id = None if action_id is None else trimmed_id(action_id, "action_id")
        from_step = None if from_step is None else trimmed_id(from_step, "from_step")
        return self._runner.run(
            self._service.fork(
                local_principal(), self._runner.at_rest(self._runnable(job_id)).action_id, action_id, from_step
            )
        )

    def feedback(self, job_id: str, feedback: str, *, request_id: str | None = None) -> Job:
        """Answer the job's question, and run it on. `request_id` is needed only when it has several."""
        return self._runner.run(
            self._service.answer(local_principal(), self._runnable(job_id).action_id, feedback, request_id)
        )

    def cancel(self, job_id: str, reason: str | None = None) -> Job:
        """End a job for good, whichever process runs it. Returns once its work has stopped."""
        job = self._find(job_id)
        cancelling = self._service.cancel(
            local_principal(), job.action_id, reason, seconds=inf, wait=lambda: self._runner.run(job)
        )
        return drive(cancelling).view()

    def inspect(self, job_id: str) -> Inspection:
        """The job with its timeline, its Flow's state and its receipts. Changes nothing."""
        return self._service.inspect(local_principal(), self._find(job_id))

    def list(
        self,
        *,
        status: Status | None = None,
        phase: Phase | None = None,
        crew_id: str | None = None,
        version: str | None = None,
        before: str | None = None,
        limit: int = 50,
    ) -> builtins.list[Job]:
        """Jobs, newest first and without their outputs. `before` is the last job of the previous page."""
        crew_id = None if crew_id is None else trimmed_id(crew_id, "crew_id")
        before = None if before is None or before == "" else trimmed_id(before, "before")
        who = local_principal()
        return self._service.jobs(
            who, status=status, phase=phase, crew_id=crew_id, version=version, before=before, limit=limit
        ).jobs

    def resolve(
        self, receipt_id: str, outcome: Literal["applied", "not_applied"], result: Any = None, note: str | None = None
    ) -> Receipt:
        """Record what a person found out about an uncertain effect."""
        return self._service.resolve(local_principal(), trimmed_id(receipt_id, "receipt_id"), outcome, result, note)

    def approvals(
        self, job_id: str | None = None, *, status: ApprovalStatus | Literal["all"] = "pending", limit: int = 1000
    ) -> builtins.list[ApprovalView]:
        """The approvals of one job or of all, newest first, each with the payload that it is for."""
        action_id = None if job_id is None else self._find(job_id).action_id
        return self._service.approvals(local_principal(), status=status, action_id=action_id, limit=limit).approvals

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
            self._registry.entry(crew_id := trimmed_id(crew_id, "crew_id"))
        self._service.set_paused(local_principal(), crew_id, paused=True)

    def unpause(self, crew_id: str | None = None) -> None:
        """Lift one crew's own pause, or every pause. `resume` then runs a job that stayed queued."""
        self._service.set_paused(local_principal(), crew_id, paused=False)

    def close(self) -> None:
        """Jobs that wait in this process leave it. They go on waiting, and are recovered as after a crash."""
        self._runner.close()
        self._jobs.close()

    start_async = async_method(start)
    resume_async = async_method(resume)
    recover_async = async_method(recover)
    fork_async = async_method(fork)
    feedback_async = async_method(feedback)
    cancel_async = async_method(cancel)
    inspect_async = async_method(inspect)
    list_async = async_method(list)
    resolve_async = async_method(resolve)
    approvals_async = async_method(approvals)
    approve_async = async_method(approve)
    reject_async = async_method(reject)
    pause_async = async_method(pause)
    unpause_async = async_method(unpause)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _find(self, job_id: str, *, to_continue: bool = False) -> JobState:
        return self._service.find(local_principal(), job_id, to_continue=to_continue)

    def _runnable(self, job_id: str) -> JobState:
        job = self._find(job_id, to_continue=True)
        self._registry.entry(job.crew_id)
        return job

    def _decide(
        self, approval_id: str, verdict: Verdict, payload_hash: str, note: str | None, approver: str | None
    ) -> Job:
        approval_id = trimmed_id(approval_id, "approval_id")
        approval = self._service.decide(local_principal(), approval_id, verdict, payload_hash, note, approver)
        job = self._find(approval.action_id)
        return self._runner.run(job) if job.crew_id in self._registry.entries else job.view()
