"""Pruning and erasing finished jobs. Their ids, hashes and outcomes always stay, since those prevent a repeat."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from pydantic import BaseModel

from crewledger.flows.engine.recovery import uncertainty
from crewledger.flows.model.errors import Conflict, UnknownId
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.principal import current_actor
from crewledger.flows.model.views import Removal
from crewledger.flows.service import compensation
from crewledger.flows.store import deliveries, index, webhook_sender
from crewledger.flows.store.family import children_of
from crewledger.flows.store.states import delete_content
from crewledger.flows.store.stores import Stores
from crewledger.receipts import Receipt, StoreError, audit
from crewledger.receipts.db.database import Row, Transaction

_JOBS_AT_A_TIME = 200
#: How long past its time a job is kept for a webhook that no server is trying to send.
_WEBHOOK_GRACE_SECONDS = 7 * 86_400

# A list of what stays, so that a field added to the state later is removed unless someone decides otherwise.
_KEPT = frozenset(
    {"id", "schema_version", "action_id", "crew_id", "operation", "request_hash", "forked_from"}
    | {"status", "phase", "created_at", "started_at", "finished_at", "attempt", "fence"}
    | {"usage", "cost", "has_unknown_cost", "error", "uncertain_outcome", "started_by", "parent", "children"}
)


class Erased(BaseModel):
    action_id: str
    #: The forks of the job, and theirs, which held copies of its content and were erased with it.
    forks: list[str]
    #: The job that this one was forked from. It has the same input, and is not touched.
    forked_from: str | None
    #: Its child jobs, and theirs, which were erased with it.
    children: list[str] = []
    #: The job whose child it is. That one made its input and holds its output, and is not touched.
    parent: str | None = None


class Pruned(BaseModel):
    pruned: int


def prune_on_request(stores: Stores, days: float) -> Pruned:
    """As with the setting, 0 days keeps everything. The audit trail records who chose the period."""
    if pruned := prune(stores, days) if days else 0:
        stores.database.write(partial(audit.record, actor=current_actor(), action="pruned", subject=f"{days:g} days"))
    return Pruned(pruned=pruned)


def prune(stores: Stores, days: float, stopped: Callable[[], bool] = lambda: False) -> int:
    """Take the content out of the jobs that ended more than `days` ago. Returns how many there were."""
    cutoff = time.time() - days * 86_400
    pruned, place = 0, (0.0, "")
    while not stopped() and (rows := index.prunable(stores.database, cutoff, place, _JOBS_AT_A_TIME)):
        place = rows[-1]["prunable_since"], rows[-1]["state_id"]
        state_ids = [row["state_id"] for row in rows if not stopped() and _prune_job(stores, row, cutoff)]
        stores.ledger.forget(state_ids, "pruned", business_receipts=False)
        stores.ledger.approvals.forget(state_ids)
        # Last, so that a crash before this leaves the rest to the next pass.
        stores.database.write(partial(_finish_pruning, state_ids))
        pruned += len(state_ids)
    return pruned


def erase(stores: Stores, job_id: str) -> Erased:
    """Remove the content of a job, its forks and its children from both databases and from their free space."""
    job = index.entry(stores.database, job_id.strip())
    for member in _with_forks(stores, job):
        _require_settled(stores, member)
    family = []
    for member in _with_forks(stores, job):
        with suppress(UnknownId):
            stores.states.change(member["action_id"], "erase", _erase_job)
        family.append(member)
    state_ids, actor = [member["state_id"] for member in family], current_actor()
    stores.ledger.forget(state_ids, "erased", business_receipts=True)
    stores.ledger.approvals.forget(state_ids)

    def record(transaction: Transaction) -> None:
        deliveries.forget_addresses(transaction, state_ids)
        for member in family:
            audit.record(transaction, actor, "erased", action_id=member["action_id"], crew_id=member["crew_id"])

    stores.database.write(record)
    for database in (stores.database, stores.ledger.database):
        database.scrub()
    return Erased(
        **{name: job[name] for name in ("action_id", "forked_from", "parent")},
        forks=[member["action_id"] for member in family[1:] if not member["parent"]],
        children=[member["action_id"] for member in family[1:] if member["parent"]],
    )


def _finish_pruning(state_ids: list[str], transaction: Transaction) -> None:
    deliveries.forget_addresses(transaction, state_ids)
    index.mark_pruned(transaction, state_ids)


def _prune_job(stores: Stores, row: Row, cutoff: float) -> bool:
    def empty(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
        moved_on = job.phase == "needs_review" or (job.finished_at or cutoff) >= cutoff
        moved_on |= bool(job.compensation and job.compensation.status != "done")
        return None if moved_on or job.content_removed else _empty(job, transaction, "pruned")

    try:
        is_untold = webhook_sender.has_yet_to_tell(stores.database, row["state_id"], cutoff - _WEBHOOK_GRACE_SECONDS)
        if is_untold or _unresolved(stores, row) or _may_be_undone_with_its_parent(stores, row):
            return False
        return row["status"] == "archived" or bool(
            stores.states.change(row["action_id"], "prune", empty).content_removed
        )
    except (UnknownId, StoreError):
        # One state that cannot be read must not keep the others. A store that cannot be written raises here.
        stores.check()
        return False


def _may_be_undone_with_its_parent(stores: Stores, row: Row) -> bool:
    if not (row["parent"] and row["status"] == "completed" and (job := stores.states.brief(row["action_id"])).undoable):
        return False
    above = compensation.undoer_of(stores, job)
    return above.status == "running" or (above.status != "completed" and above.undoable)


def _erase_job(job: JobState, transaction: Transaction) -> Sequence[Event]:
    if job.status == "running":
        raise _still_running(job.action_id)
    if job.phase == "needs_review":
        job.move("failed")
    return _empty(job, transaction, "erased")


def _empty(job: JobState, transaction: Transaction, how: Removal) -> Sequence[Event]:
    for name, value in JobState():
        if name not in _KEPT:
            setattr(job, name, value)
    job.replayable, job.content_removed = False, how
    job.error = job.error and job.error.model_copy(update={"message": f"the details were {how}", "resumable": False})
    delete_content(transaction, job.id)
    return []


def _with_forks(stores: Stores, job: Row) -> Iterator[Row]:
    """Look up a job's forks and children only after yielding it. Once the caller has emptied it, it gains no more."""
    family, seen = [job], set()
    for member in family:
        if (action_id := member["action_id"]) not in seen:
            seen.add(action_id)
            yield member
            family += [*index.forks_of(stores.database, action_id), *children_of(stores.database, action_id)]


def _unresolved(stores: Stores, row: Row) -> list[Receipt]:
    """A receipt belongs to the job that tried last, so one with a business key can be uncertain for other jobs too."""
    receipts = {receipt.receipt_id: receipt for receipt in stores.ledger.of_job(row["state_id"])}
    with suppress(UnknownId):
        job = stores.states.get(row["action_id"])
        named = {*job.stopped_by, *(effect.receipt_id for effect in job.uncertain_effects)}
        receipts |= {receipt_id: stores.ledger.get(receipt_id) for receipt_id in named - receipts.keys()}
    return uncertainty.uncertain(list(receipts.values()))


def _require_settled(stores: Stores, job: Row) -> None:
    if job["status"] == "running":
        raise _still_running(job["action_id"])
    if unresolved := _unresolved(stores, job):
        receipts = ", ".join(receipt.receipt_id for receipt in unresolved[:10])
        raise Conflict(f"job {job['action_id']!r} has uncertain effects ({receipts}); resolve them, then erase it")


def _still_running(action_id: str) -> Conflict:
    return Conflict(f"job {action_id!r} is running; cancel it or let it end, then erase it")
