"""The jobs that have been handed to this machine, one to a slot. The store has the whole queue."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable

from crewledger.flows.model.errors import UnknownId
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.store.state_json import DamagedState
from crewledger.receipts import StoreError
from crewledger.receipts.support.errors import StoreFull
from crewledger.server.changes import Changes
from crewledger.server.dispatch.supervisor import Supervisor

log = logging.getLogger("crewledger")

BACK_OFF_SECONDS = 1.0
#: A job that comes back still queued keeps its slot for this long, so that picking it again is never a busy loop.
_STILL_QUEUED_SECONDS = 0.05
#: A job whose state cannot be read is passed over for this long.
_DAMAGED_SECONDS = 30.0


class LocalQueue:
    def __init__(
        self, slots: int, jobs: Jobs, supervisor: Supervisor, changes: Changes, on_room: Callable[[], None]
    ) -> None:
        self.waiting: dict[str, None] = {}
        self.running: dict[str, asyncio.Task[None]] = {}
        self.is_open = False
        #: Set, and then replaced, whenever a job may have left the queue or ended.
        self.moved = asyncio.Event()
        self.slots, self._jobs, self._supervisor, self._changes = slots, jobs, supervisor, changes
        #: While the disk is full no attempt begins, since each would die and count towards a crash loop.
        self._disk_is_full = False
        self._reported: set[str] = set()
        self._on_room = on_room
        self._damaged_until: dict[str, float] = {}

    def __contains__(self, action_id: str) -> bool:
        return action_id in self.running or action_id in self.waiting

    @property
    def room(self) -> int:
        return self.slots - len(self.running) - len(self.waiting) if self.is_open and not self._disk_is_full else 0

    def in_hand(self) -> set[str]:
        """The jobs that must not be handed to this machine now."""
        now = time.monotonic()
        self._damaged_until = {action_id: until for action_id, until in self._damaged_until.items() if until > now}
        return {*self.running, *self.waiting, *self._damaged_until}

    def open(self) -> None:
        self.is_open = True
        self._fill()

    async def drain(self) -> None:
        self.is_open = False
        # Lets the jobs that have just been given a slot reach the supervisor.
        await asyncio.sleep(0)
        await self._supervisor.drain()
        await asyncio.gather(*self.running.values(), return_exceptions=True)

    def add(self, action_id: str) -> None:
        self.waiting[action_id] = None
        self._fill()

    async def retry_full_disk(self) -> None:
        if not self._disk_is_full:
            return
        try:
            await asyncio.to_thread(self._jobs.check)
        except StoreError as error:
            trouble = type(error)(f"{error}; the job is stored, and the same request attaches to it again")
            self._changes.fail(trouble, spare=self.running)
            await asyncio.sleep(BACK_OFF_SECONDS)
        else:
            log.info("the store can be written again")
            self._disk_is_full = False
            self._reported.clear()
            self._fill()

    def report(self, error: Exception) -> None:
        """Log a fault of the store once, however many polls meet it."""
        if str(error) not in self._reported:
            self._reported.add(str(error))
            log.error("%s", error)

    def _fill(self) -> None:
        while self.is_open and not self._disk_is_full and len(self.running) < self.slots:
            if not (action_id := next((queued for queued in self.waiting if queued not in self.running), None)):
                break
            del self.waiting[action_id]
            self.running[action_id] = asyncio.create_task(self._dispatch(action_id))
        self.moved.set()
        self.moved = asyncio.Event()

    async def _dispatch(self, action_id: str) -> None:
        try:
            ending, job = await self._supervisor.supervise(action_id)
            if ending == "broken":
                await asyncio.to_thread(self._jobs.check)
            if ending in ("broken", "failed_to_start") and self.is_open:
                await asyncio.sleep(BACK_OFF_SECONDS)
            elif job.phase == "queued" and self.is_open:
                # It may be a held job that was answered while a pause or a limit kept it from going on.
                self._supervisor.nudge(action_id)
                await asyncio.sleep(_STILL_QUEUED_SECONDS)
        except UnknownId:
            pass
        except StoreFull as error:
            self.report(error)
            self._disk_is_full = True
        except DamagedState as error:
            self.report(error)
            self._damaged_until[action_id] = time.monotonic() + _DAMAGED_SECONDS
        except StoreError as error:
            self.report(error)
            await asyncio.sleep(BACK_OFF_SECONDS)
        finally:
            del self.running[action_id]
            self._fill()
            self._on_room()
