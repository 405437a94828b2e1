"""Running a job to its end in the caller's process, for `Runtime`."""

from __future__ import annotations

import asyncio
import time
from concurrent.futures import Future, wait

from crewledger.flows.engine.attempt import Attempt
from crewledger.flows.engine.scopes.boundary import Observer
from crewledger.flows.engine.scopes.control import GRACE_SECONDS, TAKEN
from crewledger.flows.model.job import JobState
from crewledger.flows.model.phases import OWNED
from crewledger.flows.model.views import Job
from crewledger.flows.registry.entries import Registry
from crewledger.flows.runner.async_methods import in_thread, raise_if_cancelled
from crewledger.flows.runner.attempts import Attempts
from crewledger.flows.service.jobs import Jobs

_POLL_SECONDS = 0.05


class LocalRunner:
    def __init__(self, jobs: Jobs, registry: Registry, observer: Observer | None, max_held_jobs: int) -> None:
        self._jobs, self._registry, self._observer = jobs, registry, observer
        self._attempts = Attempts(max_held_jobs)
        self._submitted: dict[str, Future[Job]] = {}

    def close(self) -> None:
        self._attempts.close()

    def submit(self, job: JobState) -> None:
        """Run a queued job without waiting for it."""
        running = self._submitted.get(job.action_id)
        if job.phase in ("queued", *OWNED) and (running is None or running.done()):
            running = self._submitted[job.action_id] = in_thread(lambda: self.run(job))
            running.add_done_callback(lambda _: self._submitted.pop(job.action_id, None))

    def at_rest(self, job: JobState) -> JobState:
        """The job once any stop has finished. If its attempt has died it is failed, so that it can be resumed."""
        while (job := self._jobs.recover(job.action_id, auto_resume=False)).phase == "cancelling":
            raise_if_cancelled()
            time.sleep(_POLL_SECONDS)
        return job

    def run(self, job: JobState) -> Job:
        """Run the job, or watch whoever does, until it ends, waits or stays queued in a pause."""
        while True:
            if job.overdue():
                self._jobs.request_stop(job.action_id, "timeout")
            self._jobs.settle_all_due_waits()
            job = self._jobs.recover(job.action_id, auto_resume=True)
            if job.phase == "queued" and not self._jobs.pauses.holds(job.crew_id):
                self._attempt(job.action_id)
            elif job.phase in OWNED and (ours := self._attempts.held_by(job.owner)):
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
        """Return when the attempt has ended, or its job is held."""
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
