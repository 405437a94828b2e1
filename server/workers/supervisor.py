"""Sees one attempt through on this machine's workers: its timeout, its cancel, and what follows its death."""

from __future__ import annotations

import asyncio
import logging
from functools import partial
from typing import Self

from crewledger.flows.job import JobState
from crewledger.flows.jobs import Jobs
from crewledger.flows.replay.control import GRACE_SECONDS
from crewledger.flows.seams import keep_crewai_offline
from crewledger.server.api.changes import Changes
from crewledger.server.logs import current_action
from crewledger.server.settings import Settings
from crewledger.server.workers.loans import Loans
from crewledger.server.workers.pool import Assignment, Ending, Pool

log = logging.getLogger("crewledger")


class Supervisor:
    def __init__(self, settings: Settings, jobs: Jobs, changes: Changes) -> None:
        self.crews: list[str] = []
        self.running: dict[str, Assignment] = {}
        self._settings, self._jobs, self._changes = settings, jobs, changes
        self._pool = Pool(settings)
        self._stopping: set[Assignment] = set()
        #: Shared by attempts and by the further items of batches.
        self._slots = asyncio.Semaphore(settings.max_concurrency)
        self._draining = False

    async def __aenter__(self) -> Self:
        keep_crewai_offline()
        self.crews = await self._pool.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pool.close()

    async def supervise(self, action_id: str) -> tuple[Ending, JobState]:
        """Run a queued job's next attempt. When this returns, none of the job's work is going on here."""
        current_action.set(action_id)
        async with self._slots:
            if self._draining:
                return "ended", await asyncio.to_thread(self._jobs.states.get, action_id)
            return await self._see_through(action_id)

    async def _see_through(self, action_id: str) -> tuple[Ending, JobState]:
        assignment = self._pool.assign(action_id, partial(self._changes.notify, action_id, only_events=True))
        self.running[action_id] = assignment
        loans = Loans(self._slots, partial(assignment.order, "lend"))
        assignment.on_slots = loans.hear
        try:
            ending = await assignment.ending
            if ending == "abandoned":
                if not assignment.worker.assignments:
                    await assignment.worker.life
                return ending, await asyncio.to_thread(
                    self._jobs.finish_stop, action_id, cut_off=False, owner=assignment.owner
                )
            if ending == "died":
                log.warning("the worker of job %r is gone", action_id)
            return ending, await asyncio.to_thread(self._recover, action_id)
        finally:
            loans.close()
            del self.running[action_id]
            self._stopping.discard(assignment)
            self._changes.notify(action_id)

    def _recover(self, action_id: str) -> JobState:
        if (job := self._jobs.states.brief(action_id)).status != "running":
            return job
        return self._jobs.recover(action_id, auto_resume=self._settings.auto_resume)

    def stop(self, action_id: str) -> None:
        """Stop the work of a job that has been fenced. What does not stop in time goes with its worker."""
        if (assignment := self.running.get(action_id)) and assignment not in self._stopping:
            self._stopping.add(assignment)
            assignment.order("stop")
            timer = asyncio.get_running_loop().call_later(GRACE_SECONDS, _give_up_on, assignment)
            assignment.ending.add_done_callback(lambda _: timer.cancel())

    async def drain(self) -> None:
        """Park each job at its next safe point. What is still in flight when time is up has crashed."""
        self._draining = True
        for assignment in self.running.values():
            assignment.order("park")
        if endings := [assignment.ending for assignment in self.running.values()]:
            await asyncio.wait(endings, timeout=self._settings.drain_seconds)
        await self._pool.close()


def _give_up_on(assignment: Assignment) -> None:
    assignment.overstayed = True
    assignment.worker.retire()
