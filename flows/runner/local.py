"""Running jobs in the caller's process, for `Runtime`."""

from __future__ import annotations

import asyncio
import time
from concurrent.futures import Future, wait
from functools import partial

from crewledger.flows.engine.attempt import Attempt
from crewledger.flows.engine.scopes.boundary import Observer
from crewledger.flows.engine.scopes.control import GRACE_SECONDS, TAKEN
from crewledger.flows.model.job import JobState
from crewledger.flows.model.phases import OWNED, WAITING
from crewledger.flows.model.views import Job
from crewledger.flows.registry.entries import Registry
from crewledger.flows.runner.async_methods import raise_if_cancelled
from crewledger.flows.runner.attempts import Attempts
from crewledger.flows.runner.background import Background
from crewledger.flows.service import children
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.store import family_changes, sessions
from crewledger.flows.store.family import running_descendants

_POLL_SECONDS = 0.05
#: A look at a job's children may read thousands of rows.
_POLLS_BETWEEN_LOOKS = 5
_INTERRUPTS = (KeyboardInterrupt, SystemExit, asyncio.CancelledError)


class LocalRunner:
    def __init__(
        self, jobs: Jobs, registry: Registry, observer: Observer | None, max_held_jobs: int, max_concurrency: int
    ) -> None:
        self._jobs, self._registry, self._observer = jobs, registry, observer
        self._attempts = Attempts(max_held_jobs)
        attempt = partial(self._attempt, in_background=True)
        self._background = Background(jobs, registry.plans(), attempt, self._attempts.throttled, max_concurrency)
        #: Set by the test kit's clock, which cannot skip time while `run` blocks, and runs jobs itself.
        self.returns_at_every_wait = False

    def run_due_work(self) -> None:
        if self._registry.entries:
            self._attempts.close_at_exit()
            self._background.take_all()

    def submit(self, job: JobState) -> None:
        """Run the job in the background from now on, through its waits."""
        self._attempts.close_at_exit()
        self._background.follow(job)

    def close(self) -> None:
        self._background.stop()
        self._attempts.close()

    def at_rest(self, job: JobState) -> JobState:
        """The job once any stop has finished. If its attempt has died it is failed, so that it can be resumed."""
        while (job := self._jobs.recover(job.action_id, auto_resume=False)).phase == "cancelling":
            raise_if_cancelled()
            time.sleep(_POLL_SECONDS)
        return job

    def run(self, job: JobState, *, wait_for_turn: bool = True) -> Job:
        """Run the job, or watch whoever does, until it ends or waits.

        It stays queued in a pause, and behind a turn of its session that waits. Its caller sits out its retries, and
        its children for as long as they are at work.
        """
        with self._background.in_foreground(job):
            while True:
                if job.overdue():
                    self._jobs.request_stop(job.action_id, "timeout")
                self._jobs.settle_all_due_waits()
                job = self._jobs.recover(job.action_id, auto_resume=True)
                if job.phase == "queued" and self._background.due.may_start(job):
                    self._attempt(job.action_id)
                elif job.phase == "queued" and wait_for_turn and self._wait_for_turn(job):
                    continue
                elif job.phase in OWNED and (ours := self._attempts.held_by(job.owner)):
                    self._watch(*ours)
                elif job.phase in OWNED:
                    raise_if_cancelled()
                    time.sleep(_POLL_SECONDS)
                elif job.phase != "waiting" or self.returns_at_every_wait or not self._sit_out(job):
                    return job.view()

    def _sit_out(self, job: JobState) -> bool:
        """Give a waiting job a moment, unless it waits for something that may take days."""
        kinds = {wait.kind for wait in job.waiting_for}
        if not (kinds == {"retry"} and job.attended) and not (kinds == {"jobs"} and self._is_at_work(job)):
            return False
        if "jobs" in kinds:
            self.submit(job)
        try:
            for _ in range(_POLLS_BETWEEN_LOOKS):
                raise_if_cancelled()
                time.sleep(_POLL_SECONDS)
                if self._jobs.states.brief(job.action_id).phase != "waiting":
                    break
        except _INTERRUPTS:
            self._jobs.request_stop(job.action_id, "interrupt")
            children.advance_all(self._jobs)
            raise
        return True

    def _is_at_work(self, job: JobState) -> bool:
        """Whether the job, or one beneath it, will move on without a person, a signal or a timer."""
        kinds = {wait.kind for wait in job.waiting_for}
        if job.phase not in WAITING or "retry" in kinds:
            return job.phase != "queued" or not self._jobs.pauses.holds(job.crew_id)
        if "jobs" not in kinds:
            return False
        beneath = running_descendants(self._jobs.database, job.action_id)
        # A change that is still to be acted on may start the next child, or end the wait.
        return (
            not beneath
            or any(self._is_at_work(self._jobs.states.brief(action_id)) for action_id in beneath)
            or job.action_id in family_changes.parents(self._jobs.database)
        )

    def _wait_for_turn(self, job: JobState) -> bool:
        """Return True once a job that a limit or its session holds may start. False if that could take days."""
        jobs = self._jobs
        self._attempts.close_at_exit()
        with self._background.clearing_the_way_for(job):
            while job.phase == "queued" and not (job.overdue() or self._background.due.may_start(job)):
                if jobs.pauses.holds(job.crew_id):
                    return False
                if sessions.has_waiting_turn(jobs.database, job):
                    self.submit(job)
                    return False
                raise_if_cancelled()
                time.sleep(_POLL_SECONDS)
                job = jobs.states.brief(job.action_id)
        return True

    def _attempt(self, action_id: str, *, in_background: bool = False) -> bool:
        """Returns whether it could claim the job."""
        attempts = self._attempts
        attempt = Attempt(self._jobs, action_id, observer=self._observer, on_held=attempts.make_room)
        if ended := attempts.start(attempt, self._registry, in_background=in_background):
            self._watch(attempt, ended)
        return attempt.claimed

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
                if not self.returns_at_every_wait and any(each.kind == "jobs" for each in job.waiting_for):
                    self.submit(job)
                if job.held and not attempt.control.halt:
                    return
                # A thread cannot be killed, so a tool in flight is waited for however long it takes.
                if job.phase == "cancelling" and self._abandon(attempt, _POLL_SECONDS):
                    return
        except _INTERRUPTS:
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
