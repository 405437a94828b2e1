"""Fills this machine's free slots from the store's queue, and polls the store for what no request tells of."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable

from typing_extensions import Self

from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.queueing.due_work import DueWork
from crewledger.flows.service.queueing.picker import Pick, Throttled
from crewledger.receipts import StoreError
from crewledger.server.changes import Changes
from crewledger.server.dispatch.local_queue import BACK_OFF_SECONDS, LocalQueue
from crewledger.server.dispatch.supervisor import Supervisor
from crewledger.server.settings import Settings

log = logging.getLogger("crewledger")


class Dispatcher:
    """The dispatcher of a single machine. A subclass may override these two attributes, `_room` and `_hand_over`."""

    poll_seconds = 0.1
    #: How often jobs that execute in another process are checked for a dead owner.
    check_owners_seconds = 0.0

    def __init__(self, settings: Settings, jobs: Jobs, supervisor: Supervisor, changes: Changes) -> None:
        self.settings, self.jobs, self.supervisor, self._changes = settings, jobs, supervisor, changes
        self._may_have_work = asyncio.Event()
        self.queue = LocalQueue(settings.max_concurrency, jobs, supervisor, changes, self._may_have_work.set)
        self._due = DueWork(
            jobs, supervisor.plans, auto_resume=settings.auto_resume, check_owners_seconds=self.check_owners_seconds
        )
        self._picked: dict[str, Pick] = {}
        supervisor.on_queued = self.submit

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(self._due.start_schedules)
        # Before any new job, so that those which were interrupted keep their place.
        await self._guarded(self._poll)
        self.queue.open()
        self._loops = [asyncio.create_task(self._keep_polling()), asyncio.create_task(self._keep_feeding())]
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.queue.drain()
        for loop in self._loops:
            loop.cancel()
        await asyncio.gather(*self._loops, return_exceptions=True)

    def submit(self, action_id: str) -> None:
        """The job has been queued, or answered."""
        self.supervisor.nudge(action_id)
        self._may_have_work.set()

    def interrupt(self, action_id: str) -> None:
        """The job has been asked to stop."""
        self.queue.waiting.pop(action_id, None)
        self.supervisor.stop(action_id)
        self._changes.notify(action_id)

    async def _keep_polling(self) -> None:
        while True:
            await asyncio.sleep(self.poll_seconds)
            await self.queue.retry_full_disk()
            await self._guarded(self._poll)

    async def _keep_feeding(self) -> None:
        while await self._may_have_work.wait():
            self._may_have_work.clear()
            await self._guarded(self._feed)

    async def _guarded(self, step: Callable[[], Awaitable[None]]) -> None:
        """Every job and every timeout depends on the two loops, so no error may end them."""
        try:
            await step()
        except StoreError as error:
            self.queue.report(error)
        except Exception:
            log.exception("polling the store met a fault in crewledger")
            await asyncio.sleep(BACK_OFF_SECONDS)

    async def _poll(self) -> None:
        found = await asyncio.to_thread(self._due.catch_up, {*self.queue.running, *self.supervisor.running})
        for action_id in found.changed:
            self._changes.notify(action_id)
            self.supervisor.nudge(action_id)
        for action_id in found.stopping:
            self.supervisor.stop(action_id)
        if found.any_queued:
            self._may_have_work.set()

    async def _feed(self) -> None:
        """Jobs are picked only for slots that are free now, so that an urgent job finds no others ahead of it."""
        if (room := await self._room()) > 0:
            taken, throttled = [*self._picked.values()], Throttled({*self.supervisor.throttled}, self.queue.slots)
            for pick in await asyncio.to_thread(self._due.pick, room, taken, self.queue.in_hand(), throttled):
                self._picked[pick.action_id] = pick
                self._hand_over(pick)

    async def _room(self) -> int:
        """Forget the picks that are over, and say how many more are wanted."""
        self._picked = {action_id: pick for action_id, pick in self._picked.items() if action_id in self.queue}
        return self.queue.room

    def _hand_over(self, pick: Pick) -> None:
        self.queue.add(pick.action_id)
