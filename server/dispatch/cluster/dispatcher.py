"""The queue of several machines. A node with a free slot picks the next job, and Temporal finds it a node.

Only picked jobs have a workflow, so the order is the store's and not that of Temporal's task queue.
"""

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
from crewledger.flows.service.queueing.picker import Pick
from crewledger.receipts import StoreError
from crewledger.server.changes import Changes
from crewledger.server.dispatch.cluster.temporal import Temporal
from crewledger.server.dispatch.cluster.workflow import SUPERVISE
from crewledger.server.dispatch.dispatcher import Dispatcher
from crewledger.server.dispatch.supervisor import Supervisor
from crewledger.server.settings import Settings

log = logging.getLogger("crewledger")

_HEARTBEAT_SECONDS = 0.5
_LOOK_SECONDS = 0.5
#: A job that no node has claimed after this long is picked again, since Temporal may have lost its workflow.
_OFFER_SECONDS = 2.0
#: How often a node looks whether another has claimed the jobs that it offered.
_CHECK_OFFERS_SECONDS = 0.05


class TemporalDispatcher(Dispatcher):
    poll_seconds = 0.25
    #: Temporal notices a lost node too. This check is for the case that it has lost the workflow.
    check_owners_seconds = 3.0

    def __init__(
        self, settings: Settings, jobs: Jobs, supervisor: Supervisor, changes: Changes, temporal: Temporal
    ) -> None:
        super().__init__(settings, jobs, supervisor, changes)
        self._temporal = temporal
        #: When each pick that has yet to reach a node was given to Temporal.
        self._offered: dict[str, float] = {}
        self._next_check: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        self._temporal.start_working(self._supervise, self.settings.max_concurrency)
        return self

    async def __aexit__(self, *details: object) -> None:
        self._temporal.stop_working()
        await super().__aexit__(*details)
        await self._temporal.close()

    async def _room(self) -> int:
        if self._offered:
            queued = await asyncio.to_thread(self.jobs.queue.still_queued, list(self._offered))
            recent = time.monotonic() - _OFFER_SECONDS
            self._offered = {key: at for key, at in self._offered.items() if key in queued and at > recent}
            self._check_offers_soon()
        self._picked = {key: pick for key, pick in self._picked.items() if key in self._offered or key in self.queue}
        return 0 if self._temporal.is_behind else self.queue.room - len(self._offered)

    def _hand_over(self, pick: Pick) -> None:
        self._offered[pick.action_id] = time.monotonic()
        self._temporal.offer(pick.action_id, again=not pick.is_new)
        self._check_offers_soon()

    def _check_offers_soon(self) -> None:
        if self._next_check:
            self._next_check.cancel()
        self._next_check = asyncio.get_running_loop().call_later(_CHECK_OFFERS_SECONDS, self._may_have_work.set)

    @activity.defn(name=SUPERVISE)
    async def _supervise(self, action_id: str) -> None:
        """Run the job on this node. If Temporal times this out, the job still runs until another node fences it."""
        beating = asyncio.create_task(_keep_beating())
        try:
            if await self._needs_attempt(action_id):
                self.queue.add(action_id)
            self._offered.pop(action_id, None)
            while action_id in self.queue:
                if not self.queue.is_open and action_id not in self.queue.running:
                    raise _try_again("the node is shutting down")
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self.queue.moved.wait(), _LOOK_SECONDS)
        finally:
            beating.cancel()

    async def _needs_attempt(self, action_id: str) -> bool:
        try:
            job = await asyncio.to_thread(self.jobs.states.get, action_id)
            if job.phase == "queued" and action_id in self.queue.running:
                # A node that was frozen may be stuck in a tool of an attempt that lost the job.
                raise _try_again("an earlier attempt has not ended on this node")
            if action_id in self.queue:
                return False
            if job.status == "running" and job.crew_id not in self.supervisor.crews:
                raise _try_again("the job's crew is not in this node's registry")
            if job.phase in OWNED:
                job = await asyncio.to_thread(self.jobs.recover, action_id, auto_resume=self.settings.auto_resume)
        except UnknownId:
            return False
        except StoreError as error:
            self.queue.report(error)
            raise _try_again("the node cannot use the database") from None
        except ApplicationError:
            raise
        except Exception as error:
            # Temporal would store the error's text, which may quote the job's content.
            log.error("job %r met a fault in crewledger: %s", action_id, type(error).__name__)
            raise _try_again("the node met a fault") from None
        if job.phase in OWNED:
            raise _try_again("the job's owner may be alive")
        return job.phase == "queued"


async def _keep_beating() -> None:
    """Heartbeats come from the server's process, which runs no user code, so that no tool can delay them."""
    while True:
        await asyncio.sleep(_HEARTBEAT_SECONDS)
        activity.heartbeat()


def _try_again(why: str) -> ApplicationError:
    return ApplicationError(why, category=ApplicationErrorCategory.BENIGN)
