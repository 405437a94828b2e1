"""Taking the content out of finished jobs: by age, or on request and for good. What prevents a repeat always stays."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from pydantic import BaseModel

from crewledger.flows import doubt
from crewledger.flows.errors import Conflict, UnknownId
from crewledger.flows.job import Event, JobState, Removal
from crewledger.flows.jobs import Jobs
from crewledger.flows.principal import current_actor
from crewledger.flows.store.states import delete_content
from crewledger.receipts import StoreError, audit
from crewledger.receipts.database import Row, Transaction

_JOBS_AT_A_TIME = 200

# A list of what stays, so that a field added to the state later is removed unless someone decides otherwise.
_KEPT = frozenset(
    {"id", "schema_version", "action_id", "crew_id", "operation", "request_hash", "forked_from"}
    | {"status", "phase", "created_at", "started_at", "finished_at", "attempt", "fence"}
    | {"usage", "cost", "error", "uncertain_outcome", "started_by"}
)


class Erased(BaseModel):
    action_id: str
    #: The forks of the job, and theirs, which held copies of its content and were erased with it.
    forks: list[str]
    #: The job that this one was forked from. It has the same input, and is not touched.
    forked_from: str | None


def prune(jobs: Jobs, days: float, stopped: Callable[[], bool] = lambda: False) -> int:
    """Take the content out of the jobs that ended more than `days` ago. Returns how many there were."""
    cutoff = time.time() - days * 86_400
    pruned, place = 0, (0.0, "")
    while not stopped() and (rows := _ended_before(jobs, cutoff, place)):
        place = rows[-1]["prunable_since"], rows[-1]["state_id"]
        state_ids = [row["state_id"] for row in rows if not stopped() and _prune_job(jobs, row, cutoff)]
        jobs.ledger.forget(state_ids, "pruned", business_receipts=False)
        jobs.ledger.approvals.forget(state_ids)
        # Last, so that a crash before this leaves the rest to the next pass.
        _mark_pruned(jobs, state_ids)
        pruned += len(state_ids)
    return pruned


def erase(jobs: Jobs, job_id: str) -> Erased:
    """Remove the content of a job and of its forks from both databases, and from the space that they have freed."""
    found = jobs.database.read("SELECT * FROM jobs WHERE action_id = ? OR state_id = ?", [_known(jobs, job_id)] * 2)
    family = sorted(found, key=lambda row: row["action_id"] != job_id.strip())[:1]
    for member in family:
        _require_settled(jobs, member)
        family += _forks(jobs, member)
    # Once a job is emptied it can be forked no more, so its forks are looked up again after that.
    family = family[:1]
    for member in family:
        with suppress(UnknownId):
            jobs.states.change(member["action_id"], "erase", _erase_job)
        family += _forks(jobs, member)
    state_ids, actor = [member["state_id"] for member in family], current_actor()
    jobs.ledger.forget(state_ids, "erased", business_receipts=True)
    jobs.ledger.approvals.forget(state_ids)

    def record(transaction: Transaction) -> None:
        for member in family:
            audit.record(transaction, actor, "erased", action_id=member["action_id"], crew_id=member["crew_id"])

    jobs.database.write(record)
    for database in (jobs.database, jobs.ledger.database):
        database.scrub()
    job, *forks = family
    return Erased(action_id=job["action_id"], forks=[f["action_id"] for f in forks], forked_from=job["forked_from"])


def _ended_before(jobs: Jobs, cutoff: float, after: tuple[float, str]) -> list[Row]:
    return jobs.database.read(
        "SELECT * FROM jobs WHERE prunable_since < ? AND (prunable_since, state_id) > (?, ?) "
        "AND phase <> 'needs_review' ORDER BY prunable_since, state_id LIMIT ?",
        [cutoff, *after, _JOBS_AT_A_TIME],
    )


def _mark_pruned(jobs: Jobs, state_ids: list[str]) -> None:
    sql = "UPDATE jobs SET prunable_since = NULL WHERE state_id = ?"
    jobs.database.write(lambda transaction: transaction.executemany(sql, [(state_id,) for state_id in state_ids]))


def _prune_job(jobs: Jobs, row: Row, cutoff: float) -> bool:
    def empty(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
        moved_on = job.phase == "needs_review" or (job.finished_at or cutoff) >= cutoff
        return None if moved_on or job.content_removed else _empty(job, transaction, "pruned")

    if doubt.uncertain(jobs.ledger.of_job(row["state_id"])):
        return False
    try:
        return row["status"] == "archived" or bool(jobs.states.change(row["action_id"], "prune", empty).content_removed)
    except (UnknownId, StoreError):
        # One state that cannot be read must not keep the others. A store that cannot be written raises here.
        jobs.check()
        return False


def _erase_job(job: JobState, transaction: Transaction) -> Sequence[Event]:
    if job.status == "running":
        raise _still_running(job.action_id)
    if job.phase == "needs_review":
        job.phase = "done"
    return _empty(job, transaction, "erased")


def _empty(job: JobState, transaction: Transaction, how: Removal) -> Sequence[Event]:
    for name, value in JobState():
        if name not in _KEPT:
            setattr(job, name, value)
    job.replayable, job.content_removed = False, how
    job.error = job.error and job.error.model_copy(update={"message": f"the details were {how}", "resumable": False})
    delete_content(transaction, job.id)
    return []


def _known(jobs: Jobs, job_id: str) -> str:
    # An archived job is a conflict to `find`, but its receipts still have content.
    with suppress(Conflict):
        jobs.find(job_id, to_continue=True)
    return job_id.strip()


def _forks(jobs: Jobs, job: Row) -> list[Row]:
    return jobs.database.read("SELECT * FROM jobs WHERE forked_from = ? ORDER BY state_id", [job["action_id"]])


def _require_settled(jobs: Jobs, job: Row) -> None:
    if job["status"] == "running":
        raise _still_running(job["action_id"])
    if unresolved := doubt.uncertain(jobs.ledger.of_job(job["state_id"])):
        receipts = ", ".join(receipt.receipt_id for receipt in unresolved[:10])
        raise Conflict(f"job {job['action_id']!r} has uncertain effects ({receipts}); resolve them, then erase it")


def _still_running(action_id: str) -> Conflict:
    return Conflict(f"job {action_id!r} is running; cancel it or let it end, then erase it")
