"""The queue of one machine. The store is the queue; this keeps its front in memory, and looks for what it missed."""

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
from crewledger.receipts.errors import StoreFull
from crewledger.server.changes import Changes
from crewledger.server.dispatch.supervisor import Supervisor
from crewledger.server.settings import Settings

log = logging.getLogger("crewledger")

_BACK_OFF_SECONDS = 1.0
#: How often jobs that are held elsewhere are checked for a dead owner.
_CHECK_HELD_SECONDS = 30.0


class LocalDispatcher:
    sweep_seconds = 0.1

    def __init__(self, settings: Settings, jobs: Jobs, supervisor: Supervisor, changes: Changes) -> None:
        self._settings, self._jobs, self._supervisor, self._changes = settings, jobs, supervisor, changes
        self._queue: dict[str, None] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        self._open = False
        #: While the disk is full no attempt begins, since each would die and count against its job.
        self._stalled = False
        self._troubles: set[str] = set()
        self._last_checked_held = float("-inf")
        supervisor.on_queued = self.submit

    async def __aenter__(self) -> Self:
        # Before any new job, so that those which were interrupted keep their place.
        await self._sweep()
        self._open = True
        self._fill()
        self._sweeping = asyncio.create_task(self._keep_sweeping())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        # Lets the jobs that have just been given a slot reach the supervisor.
        await asyncio.sleep(0)
        await self._supervisor.drain()
        self._sweeping.cancel()
        await asyncio.gather(self._sweeping, *self._running.values(), return_exceptions=True)

    def submit(self, action_id: str) -> None:
        if not self._supervisor.nudge(action_id):
            self._queue[action_id] = None
            self._fill()

    def interrupt(self, action_id: str) -> None:
        self._queue.pop(action_id, None)
        self._supervisor.stop(action_id)
        self._changes.notify(action_id)

    def _fill(self) -> None:
        while self._open and not self._stalled and len(self._running) < self._settings.max_concurrency:
            if not (action_id := next((queued for queued in self._queue if queued not in self._running), None)):
                return
            del self._queue[action_id]
            self._running[action_id] = asyncio.create_task(self._dispatch(action_id))

    async def _dispatch(self, action_id: str) -> None:
        try:
            ending, job = await self._supervisor.supervise(action_id)
            if ending == "broken":
                await asyncio.to_thread(self._jobs.check)
            if ending in ("broken", "failed_to_start") and self._open:
                await asyncio.sleep(_BACK_OFF_SECONDS)
            # The sweep finds a paused job again once its pause is over.
            if (
                ending != "held"
                and job.phase == "queued"
                and not await asyncio.to_thread(self._jobs.pauses.holds, job.crew_id)
            ):
                self._queue = {action_id: None} | self._queue
        except UnknownId:
            pass
        except StoreFull as error:
            self._report(error)
            self._stalled, self._queue = True, {action_id: None} | self._queue
        except StoreError as error:
            self._report(error)
            await asyncio.sleep(_BACK_OFF_SECONDS)
        finally:
            del self._running[action_id]
            self._fill()

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(self.sweep_seconds)
            if self._stalled:
                await self._look_for_room()
            try:
                await self._sweep()
            except Exception:
                # Every timeout depends on this loop.
                log.exception("the sweep met a fault in crewledger")
                await asyncio.sleep(_BACK_OFF_SECONDS)

    async def _look_for_room(self) -> None:
        try:
            await asyncio.to_thread(self._jobs.check)
        except StoreError as error:
            trouble = type(error)(f"{error}; the job is stored, and the same request attaches to it again")
            self._changes.fail(trouble, spare=self._running)
            await asyncio.sleep(_BACK_OFF_SECONDS)
        else:
            log.info("the store can be written again")
            self._stalled = False
            self._troubles.clear()
            self._fill()

    async def _sweep(self) -> None:
        """Act on what no call told us of: deadlines, dead owners, and changes made by other processes."""
        ours = {*self._running, *self._supervisor.running}
        try:
            changed, stopping, queued = await asyncio.to_thread(self._survey, ours, not self._queue)
        except StoreError as error:
            self._report(error)
            return
        for action_id in changed:
            self._changes.notify(action_id)
            self._supervisor.nudge(action_id)
        for action_id in stopping:
            self._supervisor.stop(action_id)
        for action_id in queued:
            if action_id not in self._running:
                self.submit(action_id)

    def _survey(self, ours: set[str], want_work: bool) -> tuple[list[str], list[str], list[str]]:
        jobs, crews = self._jobs, self._supervisor.crews
        changed = jobs.states.overdue(crews)
        for action_id in changed:
            self._try(partial(jobs.request_stop, action_id, "timeout"))
        changed += [job.action_id for job in jobs.decisions.catch_up()]
        changed += jobs.settle_all_due_waits()
        owned = {phase: jobs.states.in_phase(phase, crews) for phase in OWNED}
        if time.monotonic() - self._last_checked_held > _CHECK_HELD_SECONDS:
            self._last_checked_held = time.monotonic()
            for action_id in set(jobs.states.held()) - ours:
                self._try(partial(jobs.recover, action_id, auto_resume=self._settings.auto_resume))
        requeued = []
        for action_id in self._suspects([key for ids in owned.values() for key in ids if key not in ours]):
            job = self._try(partial(jobs.recover, action_id, auto_resume=self._settings.auto_resume))
            if job and job.phase not in OWNED:
                changed.append(action_id)
                requeued += [action_id] if job.phase == "queued" else []
        free = jobs.pauses.free(crews) if want_work else []
        return changed, owned["cancelling"], requeued + (jobs.states.in_phase("queued", free) if free else [])

    def _suspects(self, others: list[str]) -> list[str]:
        """Of the jobs that execute elsewhere, those whose owners this sweep checks."""
        return others

    def _try(self, change: Callable[[], JobState]) -> JobState | None:
        """One job that cannot be read or written must not hold up the others."""
        try:
            return change()
        except (StoreError, UnknownId) as error:
            self._report(error)
            return None

    def _report(self, error: Exception) -> None:
        if str(error) not in self._troubles:
            self._troubles.add(str(error))
            log.error("%s", error)
