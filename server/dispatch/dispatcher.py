"""Feeds the local queue, and polls the store for what no request tells of: deadlines, dead owners, other processes."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from typing_extensions import Self

from crewledger.flows.model.errors import UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.model.phases import OWNED
from crewledger.flows.service.jobs import Jobs
from crewledger.receipts import StoreError
from crewledger.server.changes import Changes
from crewledger.server.dispatch.local_queue import BACK_OFF_SECONDS, LocalQueue
from crewledger.server.dispatch.supervisor import Supervisor
from crewledger.server.settings import Settings

log = logging.getLogger("crewledger")

#: How often jobs that are held by another process are checked for a dead owner.
_CHECK_HELD_SECONDS = 30.0


class Dispatcher:
    """The dispatcher of a single machine. A subclass may override `submit` and these three attributes."""

    poll_seconds = 0.1
    #: How often jobs that execute in another process are checked for a dead owner.
    check_owners_seconds = 0.0
    #: Whether a poll submits the queued jobs that it finds in the store.
    takes_queued_jobs = True

    def __init__(self, settings: Settings, jobs: Jobs, supervisor: Supervisor, changes: Changes) -> None:
        self.settings, self.jobs, self.supervisor, self._changes = settings, jobs, supervisor, changes
        self.queue = LocalQueue(settings.max_concurrency, jobs, supervisor, changes)
        self._last_checked_held = self._last_checked_owners = float("-inf")
        supervisor.on_queued = self.submit

    async def __aenter__(self) -> Self:
        # Before any new job, so that those which were interrupted keep their place.
        await self._poll()
        self.queue.open()
        self._polling = asyncio.create_task(self._keep_polling())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.queue.drain()
        self._polling.cancel()
        await asyncio.gather(self._polling, return_exceptions=True)

    def submit(self, action_id: str) -> None:
        """The job has been queued, or answered."""
        if not self.supervisor.nudge(action_id):
            self.queue.add(action_id)

    def interrupt(self, action_id: str) -> None:
        """The job has been asked to stop."""
        self.queue.waiting.pop(action_id, None)
        self.supervisor.stop(action_id)
        self._changes.notify(action_id)

    async def _keep_polling(self) -> None:
        while True:
            await asyncio.sleep(self.poll_seconds)
            await self.queue.retry_full_disk()
            try:
                await self._poll()
            except Exception:
                # Every timeout depends on this loop.
                log.exception("polling the store met a fault in crewledger")
                await asyncio.sleep(BACK_OFF_SECONDS)

    async def _poll(self) -> None:
        ours = {*self.queue.running, *self.supervisor.running}
        wants_work = self.takes_queued_jobs and not self.queue.waiting
        try:
            changed, stopping, queued = await asyncio.to_thread(self._survey, ours, wants_work)
        except StoreError as error:
            self.queue.report(error)
            return
        for action_id in changed:
            self._changes.notify(action_id)
            self.supervisor.nudge(action_id)
        for action_id in stopping:
            self.supervisor.stop(action_id)
        for action_id in queued:
            if action_id not in self.queue.running:
                self.submit(action_id)

    def _survey(self, ours: set[str], wants_work: bool) -> tuple[list[str], list[str], list[str]]:
        """The jobs that this has changed, those that must stop, and those that are ready to run."""
        jobs, crews = self.jobs, self.supervisor.crews
        changed = jobs.states.overdue(crews)
        for action_id in changed:
            self._try(partial(jobs.request_stop, action_id, "timeout"))
        changed += [job.action_id for job in jobs.decisions.catch_up()]
        changed += jobs.settle_all_due_waits()
        owned = {phase: jobs.states.in_phase(phase, crews) for phase in OWNED}
        if time.monotonic() - self._last_checked_held > _CHECK_HELD_SECONDS:
            self._last_checked_held = time.monotonic()
            for action_id in set(jobs.states.held()) - ours:
                self._try(partial(jobs.recover, action_id, auto_resume=self.settings.auto_resume))
        requeued, elsewhere = [], []
        if time.monotonic() - self._last_checked_owners >= self.check_owners_seconds:
            self._last_checked_owners = time.monotonic()
            elsewhere = [key for ids in owned.values() for key in ids if key not in ours]
        for action_id in elsewhere:
            job = self._try(partial(jobs.recover, action_id, auto_resume=self.settings.auto_resume))
            if job and job.phase not in OWNED:
                changed.append(action_id)
                requeued += [action_id] if job.phase == "queued" else []
        free = jobs.pauses.free(crews) if wants_work else []
        return changed, owned["cancelling"], requeued + (jobs.states.in_phase("queued", free) if free else [])

    def _try(self, change: Callable[[], JobState]) -> JobState | None:
        """One job that cannot be read or written must not hold up the others."""
        try:
            return change()
        except (StoreError, UnknownId) as error:
            self.queue.report(error)
            return None
