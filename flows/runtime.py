"""Durable jobs in this process, without a server."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping
from math import inf
from pathlib import Path
from typing import Any

from crewledger.flows.api.base import Answer, LocalCall, given_id
from crewledger.flows.api.endpoint import Endpoint
from crewledger.flows.api.following import JobEvent, checked_cursor, has_more, poll_pause
from crewledger.flows.api.job_api import JobApi
from crewledger.flows.engine.scopes.boundary import Observer
from crewledger.flows.model.errors import InvalidRequest
from crewledger.flows.model.job import JobState
from crewledger.flows.model.principal import local_principal
from crewledger.flows.model.views import Job
from crewledger.flows.registry.entries import Registry
from crewledger.flows.runner.async_methods import sleep
from crewledger.flows.runner.local import LocalRunner
from crewledger.flows.service.job_service import JobService
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.maintenance.backup import Backup, back_up
from crewledger.flows.store.directory import DEFAULT_NAME
from crewledger.receipts.db.database import is_url

#: How many jobs a `Runtime` keeps waiting in memory, unless it is told otherwise.
MAX_HELD_JOBS = 100
_EVENTS_AT_A_TIME = 64
_POLL_SECONDS = 0.05


class Runtime(JobApi):
    """Runs the crews and Flows of `registry` against a state directory or a postgresql:// URL, which processes share.

    While it is open it runs due work, `max_concurrency` jobs at a time; without `background`, only its own jobs.
    With an empty registry it runs nothing, and can submit, read and steer the jobs that other processes run.
    Ctrl-C, or cancelling the task of an async method, stops the job that the call is running, ready to resume.
    """

    def __init__(
        self,
        registry: Mapping[str, Any] | Registry,
        state_dir: str | os.PathLike[str] | Jobs = DEFAULT_NAME,
        *,
        training_dir: str | os.PathLike[str] | None = None,
        observer: Observer | None = None,
        max_held_jobs: int = MAX_HELD_JOBS,
        background: bool = True,
        max_concurrency: int = 8,
    ) -> None:
        for name, value, least in (("max_held_jobs", max_held_jobs, 0), ("max_concurrency", max_concurrency, 1)):
            if type(value) is not int or value < least:
                raise InvalidRequest(f"{name} must be a whole number of at least {least}, not {value!r}")
        self._registry = registry if isinstance(registry, Registry) else Registry(registry, training_dir)
        if isinstance(state_dir, Jobs):
            self._jobs = state_dir
        else:
            self._jobs = Jobs.connect(str(state_dir)) if is_url(state_dir) else Jobs.open(Path(state_dir).expanduser())
        self._service = JobService(self._jobs)
        self._runner = LocalRunner(self._jobs, self._registry, observer, max_held_jobs, max_concurrency)
        if background:
            self._runner.run_due_work()

    def get(self, job_id: str) -> Job:
        return self._find(job_id).view()

    def events(self, job_id: str, *, cursor: int = 0) -> Generator[JobEvent, None, None]:
        for events, pause in self._batches(job_id, cursor):
            yield from events
            sleep(pause)

    async def events_async(self, job_id: str, *, cursor: int = 0) -> AsyncGenerator[JobEvent, None]:
        batches = self._batches(job_id, cursor)
        while batch := await asyncio.to_thread(lambda: next(batches, None)):
            for event in batch[0]:
                yield event
            await asyncio.sleep(batch[1])

    def back_up(self, destination: str | os.PathLike[str]) -> Backup:
        return back_up(self._jobs, Path(destination))

    def close(self) -> None:
        """Jobs that wait in this process leave it. They go on waiting, and are recovered as after a crash."""
        self._runner.close()
        self._jobs.close()

    def _ask(self, answer: type[Answer], local: LocalCall[Answer], remote: Endpoint) -> Answer:
        return local(self._service, local_principal())

    def _find(self, job_id: str, *, to_continue: bool = False) -> JobState:
        return self._service.find(local_principal(), given_id(job_id, "a job's id"), to_continue=to_continue)

    def _to_continue(self, job_id: str, wait: bool, *, at_rest: bool = False) -> str:
        job = self._find(job_id, to_continue=True)
        self._require_crew(job.crew_id, wait)
        return (self._runner.at_rest(job) if at_rest else job).action_id

    def _require_crew(self, crew_id: str, wait: bool) -> None:
        if wait or self._registry.entries:
            self._registry.entry(crew_id)

    def _runs(self, job: Job | JobState) -> bool:
        return job.crew_id in self._registry.entries

    def _go_on(self, job: Job, wait: bool) -> Job:
        if not self._runs(job) or job.status != "running":
            return job
        state = self._jobs.states.get(job.action_id)
        if wait:
            return self._runner.run(state)
        self._runner.submit(state)
        return job

    def _look(self, job_id: str, deadline: float) -> Job:
        """A job that nobody runs, such as one whose submitter has died, is run by whoever waits for it."""
        return self._go_on(self.get(job_id), wait=False)

    def _while_stopping(self, action_id: str, deadline: float) -> None:
        # The job's owner ends it. `recover` does that for an owner that has died.
        job = self._jobs.recover(action_id, auto_resume=False)
        if self._runs(job) and deadline == inf:
            self._runner.run(job)
        elif self._go_on(job.view(), wait=False).status == "running":
            sleep(_POLL_SECONDS)
        if job.children:
            sleep(_POLL_SECONDS)

    def _batches(self, job_id: str, cursor: int) -> Iterator[tuple[list[JobEvent], float]]:
        """The events that are stored by now, and how long to pause before asking for more."""
        job, quiet_since = self._look(job_id, inf), time.monotonic()
        checked_cursor(cursor, job)
        while has_more(job, cursor):
            state = self._service.brief(local_principal(), job.action_id)
            stored = self._service.events(local_principal(), state, cursor, _EVENTS_AT_A_TIME)
            events = [JobEvent.model_validate_json(event.to_json()) for event in stored]
            if events:
                cursor, quiet_since = cursor + len(events), time.monotonic()
            yield events, 0 if events else poll_pause(time.monotonic() - quiet_since)
            if events and events[-1].is_last:
                return
            job = state.view()
