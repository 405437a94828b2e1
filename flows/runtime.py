"""Durable jobs in this process, without a server."""

from __future__ import annotations

import contextvars
import os
import threading
import time
import uuid
from collections.abc import Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Literal, Self

from crewledger.flows.attempt import Attempt
from crewledger.flows.job import OWNED, Job, JobState
from crewledger.flows.jobs import Jobs
from crewledger.flows.registry import Registry
from crewledger.flows.replay.boundary import Observer
from crewledger.flows.replay.control import GRACE_SECONDS, TAKEN
from crewledger.flows.request import Request, checked_id, checked_input
from crewledger.receipts import Receipt

_POLL_SECONDS = 0.05


class Runtime:
    """Runs the crews and Flows of `registry` against a state directory, which several processes may share."""

    def __init__(
        self, registry: Mapping[str, Any], state_dir: str | os.PathLike[str], *, observer: Observer | None = None
    ) -> None:
        self._registry = Registry(registry)
        self._jobs = Jobs.open(Path(state_dir))
        self._observer = observer

    def start(
        self,
        crew_id: str,
        inputs: dict[str, Any] | None = None,
        *,
        action_id: str | None = None,
        timeout_ms: int | None = None,
    ) -> Job:
        """Run a job until it ends or waits for a person. The same action id and inputs give the same job again."""
        self._registry.entry(crew_id := checked_id(crew_id, "crew_id").strip())
        action_id = f"act_{uuid.uuid4().hex}" if action_id is None else checked_id(action_id).strip()
        request = Request(crew_id, action_id, checked_input(inputs or {}), timeout_ms=timeout_ms)
        return self._see_through(self._jobs.admit(request))

    def resume(self, job_id: str) -> Job:
        """Go on with an interrupted or failed job, named by its action id or state id."""
        return self._see_through(self._jobs.resume(self._runnable(job_id).action_id))

    def fork(self, job_id: str, *, action_id: str | None = None, from_step: str | None = None) -> Job:
        """Run a new lineage that keeps the job's work before `from_step`, or all of it."""
        source = self._runnable(job_id)
        return self._see_through(self._jobs.fork(source.action_id, action_id and action_id.strip(), from_step))

    def inspect(self, job_id: str) -> Job:
        return self._jobs.find(job_id).view()

    def resolve(
        self, receipt_id: str, outcome: Literal["applied", "not_applied"], result: Any = None, note: str | None = None
    ) -> Receipt:
        """Record what a person found out about an uncertain effect."""
        return self._jobs.resolve(receipt_id.strip(), outcome, result, note)

    def close(self) -> None:
        self._jobs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _runnable(self, job_id: str) -> JobState:
        job = self._jobs.find(job_id, to_continue=True)
        self._registry.entry(job.crew_id)
        return self._jobs.recover(job.action_id, auto_resume=False)

    def _see_through(self, job: JobState) -> Job:
        while job.phase == "queued" or job.phase in OWNED:
            if job.phase == "queued":
                self._attempt(job.action_id)
            else:
                time.sleep(_POLL_SECONDS)
            job = self._jobs.recover(job.action_id, auto_resume=False)
        return job.view()

    def _attempt(self, action_id: str) -> None:
        attempt = Attempt(self._jobs, self._registry, action_id, observer=self._observer)
        ended: Future[None] = Future()

        def execute() -> None:
            try:
                attempt.execute()
                ended.set_result(None)
            except BaseException as error:
                ended.set_exception(error)

        # A thread of its own keeps the job off the caller's event loop, and leaves this one free to stop it.
        threading.Thread(target=contextvars.copy_context().run, args=(execute,), daemon=True).start()
        while not wait([ended], _POLL_SECONDS).done:
            if self._jobs.request_stop(action_id, "timeout").phase == "cancelling":
                attempt.control.stop(TAKEN)
                # A thread cannot be killed, so a tool in flight is waited for however long it takes.
                if attempt.control.wait_until_stopped(GRACE_SECONDS) == "abandoned":
                    self._jobs.finish_stop(action_id, cut_off=False)
                    return
        ended.result()
