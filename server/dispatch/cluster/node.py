"""A server's further duties when its stores are in PostgreSQL, where other nodes change them too."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, cast

from crewledger.flows.service.jobs import Jobs
from crewledger.flows.store import index
from crewledger.receipts import StoreError
from crewledger.receipts.db.database import require_cluster_extra
from crewledger.receipts.db.postgres.database import PostgresDatabase
from crewledger.receipts.db.postgres.owners import NodeOwners
from crewledger.server.changes import Changes
from crewledger.server.dispatch.dispatcher import Dispatcher
from crewledger.server.dispatch.supervisor import Supervisor
from crewledger.server.settings import Settings

if TYPE_CHECKING:
    from crewledger.server.dispatch.cluster.temporal import Temporal

#: How long a request waits for the database to come back, before it is told to ask again.
_REQUEST_PATIENCE = 5.0
#: Fewer than on SQLite, because each of these threads holds a connection while it works.
_STORE_THREADS = 10
_FOLLOW_SECONDS = 0.05
_PROBE_SECONDS = 3.0
_TIDY_SECONDS = 3600.0


class Node:
    def __init__(self, settings: Settings, jobs: Jobs, supervisor: Supervisor, changes: Changes) -> None:
        self._settings, self._jobs, self._supervisor, self._changes = settings, jobs, supervisor, changes
        self._databases = [cast(PostgresDatabase, database) for database in (jobs.database, jobs.ledger.database)]
        self._temporal: Temporal | None = None
        # Its own thread, so that a busy node does not look like one that has lost its database.
        self._probing = ThreadPoolExecutor(1, "crewledger-health")

    @asynccontextmanager
    async def joined(self) -> AsyncIterator[Dispatcher]:
        """Take part in the cluster. Gives the dispatcher, which is yet to be entered."""
        self._databases[0].connections.patience = _REQUEST_PATIENCE
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_STORE_THREADS, "crewledger-store"))
        dispatcher = await self._dispatcher()
        cast(NodeOwners, self._jobs.database.owners).keep_renewing()
        duties = [asyncio.create_task(duty) for duty in (self._keep_following(), self._keep_deleting_old_commits())]
        try:
            yield dispatcher
        finally:
            for duty in duties:
                duty.cancel()

    async def trouble(self) -> str | None:
        """Why this node cannot take work just now, if it cannot."""
        try:
            check = asyncio.get_running_loop().run_in_executor(self._probing, self._jobs.check)
            await asyncio.wait_for(check, _PROBE_SECONDS)
        except asyncio.TimeoutError:
            return f"{self._databases[0].connections.name} does not answer"
        except StoreError as error:
            return str(error)
        if self._temporal and not await self._temporal.reachable():
            return f"cannot reach Temporal at {self._settings.temporal_address}; new jobs are stored, and stay queued"
        return None

    async def _dispatcher(self) -> Dispatcher:
        parts = (self._settings, self._jobs, self._supervisor, self._changes)
        if not self._settings.temporal_address:
            return Dispatcher(*parts)
        require_cluster_extra("temporalio")
        from crewledger.server.dispatch.cluster.dispatcher import TemporalDispatcher
        from crewledger.server.dispatch.cluster.temporal import Temporal, connect

        self._temporal = Temporal(await connect(self._settings.temporal_address), self._jobs.ledger.store_id)
        return TemporalDispatcher(*parts, self._temporal)

    async def _keep_following(self) -> None:
        """Wake the requests whose jobs changed elsewhere, and stop the jobs that were cancelled elsewhere.

        One read covers them all. NOTIFY would put every commit of the database behind one lock.
        """
        seen: dict[str, tuple[int, str]] = {}
        while True:
            await asyncio.sleep(_FOLLOW_SECONDS)
            if not (action_ids := list({*self._changes.watched(), *self._supervisor.running})):
                continue
            with suppress(StoreError):
                rows = await asyncio.to_thread(index.revisions, self._jobs.database, action_ids)
                before, seen = seen, {row["action_id"]: (row["revision"], row["phase"]) for row in rows}
                for row in rows:
                    revision, phase = before.get(row["action_id"], (None, None))
                    if revision != row["revision"]:
                        self._changes.notify(row["action_id"], only_events=phase == row["phase"] == "executing")
                        self._supervisor.nudge(row["action_id"])
                    if row["phase"] == "cancelling" or row["status"] == "cancelled":
                        self._supervisor.stop(row["action_id"])

    async def _keep_deleting_old_commits(self) -> None:
        while True:
            for database in self._databases:
                with suppress(StoreError):
                    await asyncio.to_thread(database.forget_old_commits)
            await asyncio.sleep(_TIDY_SECONDS)
