"""The queue of several machines. Temporal picks the node; on that node a job is dispatched as on a single machine."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from typing_extensions import Self

from crewledger.flows.model.errors import UnknownId
from crewledger.flows.model.phases import OWNED
from crewledger.flows.service.jobs import Jobs
from crewledger.receipts import StoreError
from crewledger.server.changes import Changes
from crewledger.server.dispatch.cluster.temporal import Temporal
from crewledger.server.dispatch.cluster.workflow import SUPERVISE
from crewledger.server.dispatch.local_queue import LocalDispatcher
from crewledger.server.dispatch.supervisor import Supervisor
from crewledger.server.settings import Settings

log = logging.getLogger("crewledger")

_HEARTBEAT_SECONDS = 0.5
_LOOK_SECONDS = 0.5
#: Every job comes to be among the oldest, so a long queue need not be read whole.
_OLDEST = 100
#: Temporal notices a lost node. The sweep does too, in case Temporal has lost the workflow.
_SUSPECT_SECONDS = 3.0


class TemporalDispatcher(LocalDispatcher):
    sweep_seconds = 0.25

    def __init__(
        self, settings: Settings, jobs: Jobs, supervisor: Supervisor, changes: Changes, temporal: Temporal
    ) -> None:
        super().__init__(settings, jobs, supervisor, changes)
        self._temporal = temporal
        self._last_suspected = float("-inf")
        self._slot_freed = asyncio.Event()

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        self._temporal.start_working(self._supervise, self._settings.max_concurrency)
        self._looking = asyncio.create_task(self._keep_looking())
        return self

    async def __aexit__(self, *details: object) -> None:
        self._looking.cancel()
        self._temporal.stop_working()
        await super().__aexit__(*details)
        await self._temporal.close()

    def submit(self, action_id: str) -> None:
        if not self._supervisor.nudge(action_id):
            self._temporal.announce(action_id)

    @activity.defn(name=SUPERVISE)
    async def _supervise(self, action_id: str) -> None:
        """Temporal's giving up on this activity stops no work: only the fence does, once the owner's lease is out."""
        beating = asyncio.create_task(_keep_beating())
        try:
            if await self._needs_attempt(action_id):
                super().submit(action_id)
            while self._holds(action_id):
                if not self._open and action_id not in self._running:
                    raise _try_again("the node is shutting down")
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._slot_freed.wait(), _LOOK_SECONDS)
        finally:
            beating.cancel()

    async def _needs_attempt(self, action_id: str) -> bool:
        try:
            job = await asyncio.to_thread(self._jobs.states.get, action_id)
            if job.phase == "queued" and action_id in self._running:
                # A node that was frozen may be stuck in a tool of an attempt that lost the job.
                raise _try_again("an earlier attempt has not ended on this node")
            if self._holds(action_id):
                return False
            if job.status == "running" and job.crew_id not in self._supervisor.crews:
                raise _try_again("the job's crew is not in this node's registry")
            if job.phase in OWNED:
                job = await asyncio.to_thread(self._jobs.recover, action_id, auto_resume=self._settings.auto_resume)
        except UnknownId:
            return False
        except StoreError as error:
            self._report(error)
            raise _try_again("the node cannot use the database") from None
        except ApplicationError:
            raise
        except Exception as error:
            # Temporal would keep its text, which may quote the job.
            log.error("job %r met a fault in crewledger: %s", action_id, type(error).__name__)
            raise _try_again("the node met a fault") from None
        if job.phase in OWNED:
            raise _try_again("the job's owner may be alive")
        return job.phase == "queued"

    def _holds(self, action_id: str) -> bool:
        return action_id in self._running or action_id in self._queue

    def _fill(self) -> None:
        super()._fill()
        self._slot_freed.set()
        self._slot_freed = asyncio.Event()

    def _survey(self, ours: set[str], want_work: bool) -> tuple[list[str], list[str], list[str]]:
        return super()._survey(ours, want_work=False)

    def _suspects(self, others: list[str]) -> list[str]:
        if time.monotonic() - self._last_suspected < _SUSPECT_SECONDS:
            return []
        self._last_suspected = time.monotonic()
        return others

    async def _keep_looking(self) -> None:
        """The store is the queue still. A command, a crash or Temporal's own loss leaves jobs with no workflow."""
        seen: set[str] = set()
        while True:
            try:
                free = await asyncio.to_thread(self._jobs.pauses.free, self._supervisor.crews)
                queued = await asyncio.to_thread(self._jobs.states.in_phase, "queued", free, _OLDEST) if free else []
            except StoreError as error:
                self._report(error)
            else:
                # A busy node expects jobs to wait, and minds only the one that the others may be overtaking.
                busy = len(self._running) >= self._settings.max_concurrency
                self._temporal.ensure([action_id for action_id in queued[: 1 if busy else None] if action_id in seen])
                seen = set(queued)
            await asyncio.sleep(_LOOK_SECONDS)


async def _keep_beating() -> None:
    """From the server's process, which runs none of the user's code, so that no tool can starve it."""
    while True:
        await asyncio.sleep(_HEARTBEAT_SECONDS)
        activity.heartbeat()


def _try_again(why: str) -> ApplicationError:
    return ApplicationError(why, category=ApplicationErrorCategory.BENIGN)
