"""The queue of several machines. Temporal picks the node; on that node a job is dispatched as on a single machine."""

from __future__ import annotations

import asyncio
import logging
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
from crewledger.server.dispatch.dispatcher import Dispatcher
from crewledger.server.dispatch.supervisor import Supervisor
from crewledger.server.settings import Settings

log = logging.getLogger("crewledger")

_HEARTBEAT_SECONDS = 0.5
_LOOK_SECONDS = 0.5
#: How many queued jobs are checked for a workflow. The others' turn comes as the queue moves.
_OLDEST = 100


class TemporalDispatcher(Dispatcher):
    poll_seconds = 0.25
    #: Temporal notices a lost node too. This check is for the case that it has lost the workflow.
    check_owners_seconds = 3.0
    takes_queued_jobs = False

    def __init__(
        self, settings: Settings, jobs: Jobs, supervisor: Supervisor, changes: Changes, temporal: Temporal
    ) -> None:
        super().__init__(settings, jobs, supervisor, changes)
        self._temporal = temporal

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        self._temporal.start_working(self._supervise, self.settings.max_concurrency)
        self._starting_workflows = asyncio.create_task(self._keep_starting_workflows())
        return self

    async def __aexit__(self, *details: object) -> None:
        self._starting_workflows.cancel()
        self._temporal.stop_working()
        await super().__aexit__(*details)
        await self._temporal.close()

    def submit(self, action_id: str) -> None:
        if not self.supervisor.nudge(action_id):
            self._temporal.announce(action_id)

    @activity.defn(name=SUPERVISE)
    async def _supervise(self, action_id: str) -> None:
        """Run the job on this node. If Temporal times this out, the job still runs until another node fences it."""
        beating = asyncio.create_task(_keep_beating())
        try:
            if await self._needs_attempt(action_id):
                super().submit(action_id)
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

    async def _keep_starting_workflows(self) -> None:
        """Start workflows for queued jobs that have none, as after a command, a crash, or a loss of Temporal's data."""
        seen: set[str] = set()
        while True:
            try:
                free = await asyncio.to_thread(self.jobs.pauses.free, self.supervisor.crews)
                queued = await asyncio.to_thread(self.jobs.states.in_phase, "queued", free, _OLDEST) if free else []
            except StoreError as error:
                self.queue.report(error)
            else:
                # On a busy node jobs wait anyway, so only the oldest is checked: later ones may be overtaking it.
                first = queued[: 1 if self.queue.is_busy else None]
                self._temporal.ensure([action_id for action_id in first if action_id in seen])
                seen = set(queued)
            await asyncio.sleep(_LOOK_SECONDS)


async def _keep_beating() -> None:
    """Heartbeats come from the server's process, which runs no user code, so that no tool can delay them."""
    while True:
        await asyncio.sleep(_HEARTBEAT_SECONDS)
        activity.heartbeat()


def _try_again(why: str) -> ApplicationError:
    return ApplicationError(why, category=ApplicationErrorCategory.BENIGN)
