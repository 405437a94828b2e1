"""Opening the stores, with the changes that dispatchers and `JobService` make to the jobs in them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from typing_extensions import Self

from crewledger.flows.model.errors import UnknownId
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.phases import WAITING
from crewledger.flows.service import admission, children, recovery, resolving
from crewledger.flows.service.access.decisions import Decisions
from crewledger.flows.service.maintenance.restore import stop_if_restored
from crewledger.flows.store.directory import open_directory
from crewledger.flows.store.stores import Stores, settle_due
from crewledger.flows.store.waits import jobs_with_due_waits
from crewledger.receipts import StoreError
from crewledger.receipts.db.database import Transaction, require_cluster_extra


class Jobs(Stores):
    """Nothing here asks who is calling. Whatever is done on somebody's behalf goes through `JobService`."""

    @classmethod
    def open(cls, directory: Path) -> Self:
        return cls(*open_directory(directory))

    @classmethod
    def connect(cls, database_url: str, directory: Path | None = None, *, renew_leases: bool = True) -> Self:
        """Both stores in PostgreSQL. A `directory` holds this node's locks."""
        require_cluster_extra("psycopg")
        from crewledger.flows.store.postgres import open_postgres

        database, ledger = open_postgres(database_url, directory, renew_leases=renew_leases)
        stop_if_restored(jobs := cls(database, ledger), database)
        return jobs

    admit = admission.admit
    fork = admission.fork
    resume = admission.resume
    resolve = resolving.resolve
    claim = recovery.claim
    request_stop = recovery.request_stop
    finish_stop = recovery.finish_stop

    @property
    def decisions(self) -> Decisions:
        return Decisions(self)

    def recover(self, action_id: str, *, auto_resume: bool, planned: bool = False) -> JobState:
        return recovery.recover(
            self, action_id, auto_resume=auto_resume, planned=planned, catch_up=self.decisions.catch_up
        )

    def settle_all_due_waits(self) -> list[str]:
        """Returns the jobs that had a wait whose time had come, or a change among their children."""
        due = jobs_with_due_waits(self.database)
        was_waiting: dict[str, bool] = {}

        def settle(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
            was_waiting[job.action_id] = job.phase in WAITING
            return settle_due(job, transaction)

        for job in self.states.change_each(due, "settle_wait", settle):
            if was_waiting[job.action_id]:
                # One job that cannot be recovered must not hold up the others.
                with suppress(StoreError, UnknownId):
                    recovery.after_wait(self, job)
        return due + children.advance_all(self)
