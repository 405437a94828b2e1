"""Stopping the unfinished jobs of a restored store for review, since the original may have gone on with them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from typing_extensions import Self

from crewledger.flows.engine.recovery import uncertainty
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.principal import SYSTEM
from crewledger.flows.model.views import JobError
from crewledger.flows.service import compensation
from crewledger.flows.store import index, schedules
from crewledger.flows.store.state_json import DamagedState
from crewledger.flows.store.stores import Stores
from crewledger.receipts.approvals import Approval
from crewledger.receipts.db.database import Transaction

if TYPE_CHECKING:
    from crewledger.receipts.db.postgres.database import PostgresDatabase


@dataclass(frozen=True)
class Unfinished:
    """What the original may have gone on with: jobs, queued and waiting ones too, and approvals that it could spend."""

    jobs: list[JobState]
    approvals: list[Approval]

    @classmethod
    def of(cls, copy: Stores) -> Self:
        jobs = []
        for action_id in index.running(copy.database):
            # A job that cannot be read cannot run either.
            with suppress(DamagedState):
                jobs.append(copy.states.get(action_id))
        return cls(jobs, copy.ledger.approvals.unspent())

    def stop_for_review(self, copy: Stores, source: str) -> None:
        message = (
            f"the job was restored from {source}, and nothing records what it did after that; "
            "check the outside systems before you resume it"
        )

        undos = {job.id: compensation.progress(copy, job) for job in self.jobs if job.undoable or job.compensation}

        def stop(
            seen: JobState, found: uncertainty.Assessment, job: JobState, _: Transaction
        ) -> Sequence[Event] | None:
            # Another node has stopped it for review already, and someone may have resumed it since.
            if job.status != "running" or job.fence != seen.fence:
                return None
            job.fence += 1
            job.uncertain_effects = uncertainty.listed(found.effects)
            job.stopped_by = [receipt.receipt_id for receipt in found.blocking]
            if job.stopping == "cancel" and job.undoable and not job.compensation:
                job.compensate("cancelled", cut_off=True)
            if job.compensation:
                # The original may have undone more, so the rest waits until a person asks for it.
                job.cut_off = True
                return [job.end_compensation(*undos.get(job.id, ([], [])))]
            if job.stopping == "cancel":
                return [job.cancel(uncertain=True)]
            return [job.fail(JobError(type="Restored", message=message), "needs_review", uncertain=True)]

        for seen in self.jobs:
            found = uncertainty.assess(copy.records(seen), copy.ledger.of_job(seen.id))
            copy.states.change(seen.action_id, "backup", partial(stop, seen, found))
        schedules.forget_missed_times(copy.database)
        for approval in self.approvals:
            copy.ledger.approvals.lapse(approval, "withdrawn", SYSTEM)


def stop_if_restored(stores: Stores, database: PostgresDatabase) -> None:
    """For a restored PostgreSQL dump, the first process that opens it does what `back_up` does in its copy."""
    if not database.has_moved():
        return
    unfinished = Unfinished.of(stores)
    # Check again: if another node has done this meanwhile, the list may have jobs that are newer than the restore.
    if database.has_moved():
        unfinished.stop_for_review(stores, "a dump of the database")
        database.record_place()
