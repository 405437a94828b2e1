"""Which effects of a job are left to undo, and queueing an ended job for that. The ledger is the only truth here."""

from __future__ import annotations

import heapq
import json
from collections.abc import Sequence
from contextlib import suppress

from crewledger.flows.engine.recovery import uncertainty
from crewledger.flows.model.children import map_id_of
from crewledger.flows.model.compensation import Cause, Undo
from crewledger.flows.model.errors import Conflict, UnknownId
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.phases import REOPENED_TO_UNDO
from crewledger.flows.model.views import UncertainEffect
from crewledger.flows.store import family, index
from crewledger.flows.store.events import reopen_log
from crewledger.flows.store.stores import Stores, audit_entry
from crewledger.receipts import Receipt
from crewledger.receipts.db.database import Transaction


def effects_and_undos(stores: Stores, job: JobState) -> list[tuple[Receipt, Receipt | None]]:
    """Newest first, the effects of the job and of its completed children, each with its undo if that was tried."""
    undos = {receipt.undoes: receipt for receipt in stores.ledger.of_job(job.id) if receipt.undoes}
    by_job = (_newest_first(stores, state_id) for state_id in performers(stores, job))
    effects = heapq.merge(*by_job, key=lambda effect: effect.created_at, reverse=True)
    return [(effect, undos.get(effect.receipt_id)) for effect in effects]


def performers(stores: Stores, job: JobState) -> list[str]:
    """The state ids of the jobs whose effects this one undoes. A child that has not completed undoes its own."""
    return [job.id, *(row["state_id"] for row in family.completed_descendants(stores.database, job))]


def undoer_of(stores: Stores, job: JobState) -> JobState:
    """The job whose undoing would take back this one's effects."""
    with suppress(UnknownId):
        while job.status == "completed" and job.parent:
            job = stores.states.brief(job.parent)
    return job


def undone_children(stores: Stores, job: JobState) -> set[str]:
    """The action ids of the completed children whose effects, or whose descendants', an undo has acted on."""
    return {
        row["child"]
        for row in family.completed_descendants(stores.database, job)
        if any(effect.undo_status not in (None, "not_applied") for effect in stores.ledger.undoable(row["state_id"]))
    }


def is_due(job: JobState, effect: Receipt, undo: Receipt | None) -> bool:
    """Whether to call an undo now. One that raises is called once for each time that the job is queued for undoing."""
    if effect.status != "applied" or undo is None:
        return effect.status == "applied"
    is_from_before = undo.updated_at < job.compensating_since
    if undo.status == "not_applied":
        return is_from_before or bool(undo.resolved_by)
    was_cut_short = bool(undo.owner)
    return undo.status == "uncertain" and undo.recoverable and (is_from_before or was_cut_short)


def view(effect: Receipt, undo: Receipt | None) -> Undo:
    shown = Undo(
        name=effect.name,
        receipt_id=effect.receipt_id,
        undo_receipt_id=undo.receipt_id if undo else None,
        status="pending",
    )
    if effect.status != "applied":
        shown.status = "effect_uncertain"
    elif undo and undo.status == "applied":
        shown.status = "undone"
    elif undo and not undo.resolved_by:
        shown.status = "failed" if undo.status == "not_applied" else "uncertain"
        shown.error = undo.error and undo.error.partition(":")[0]
    return shown


def progress(stores: Stores, job: JobState) -> tuple[list[Undo], list[UncertainEffect]]:
    """The job's undos, and its effects and undos that are uncertain."""
    pairs = effects_and_undos(stores, job)
    receipts = [*stores.ledger.of_job(job.id), *(effect for effect, _ in pairs)]
    return [view(*pair) for pair in pairs], uncertainty.listed(uncertainty.uncertain(receipts))


def undo(stores: Stores, action_id: str) -> JobState:
    """Give up a failed job and have its effects undone, or try again the undos that an ended job has left."""
    seen = stores.states.get(action_id)
    if seen.compensation and seen.status == "running":
        return seen
    if seen.status in ("running", "completed"):
        advice = "cancel it to have it undone" if seen.status == "running" else "only a job that did not can be undone"
        raise Conflict(f"job {action_id!r} {'is running' if seen.status == 'running' else 'completed'}; {advice}")
    if not seen.replayable:
        raise Conflict(f"the content of job {action_id!r} is gone, so it cannot be undone")
    standing = [effect for effect, _ in effects_and_undos(stores, seen) if not effect.undone]
    if not standing and seen.compensation:
        return catch_up(stores, action_id)
    if not standing and not (seen.undoable and seen.children):
        raise Conflict(f"job {action_id!r} has performed no effect that is declared with compensate=")
    if fork := _fork_that_keeps(stores, seen, standing):
        raise Conflict(f"job {action_id!r} cannot be undone, since its fork {fork!r} rests on its effects")
    record = audit_entry("undo_requested", seen)

    def give_up(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
        if (job.stage, job.fence, job.replayable) != (seen.stage, seen.fence, True):
            return None
        record(transaction)
        return queue(job, transaction)

    job = stores.states.change(action_id, "undo", give_up)
    return job if job.compensation else undo(stores, action_id)


def note_applied(stores: Stores, action_id: str) -> None:
    """A correction has shown that the job did perform an effect with an undo, after it was thought to have none."""

    def mark(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
        if job.undoable or job.compensation or job.status == "completed" or not job.replayable:
            return None
        job.undoable = True
        return queue(job, transaction) if job.stage in REOPENED_TO_UNDO else []

    stores.states.change(action_id, "resolve", mark)


def catch_up(stores: Stores, action_id: str) -> JobState:
    """After a resolution: bring an undone job's view up to date, and queue the job if that has left an undo to do."""
    seen = stores.states.get(action_id)
    if seen.status == "running" or not seen.compensation:
        return seen
    undos, uncertain = progress(stores, seen)
    if (undos, uncertain) == (seen.compensation.undos, seen.uncertain_effects):
        return seen
    standing = [effect for effect, _ in effects_and_undos(stores, seen) if not effect.undone]
    goes_on = any(each.status == "pending" for each in undos) and not _fork_that_keeps(stores, seen, standing)
    moved_on = False

    def update(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
        nonlocal moved_on
        if moved_on := job != seen:
            return None
        job.note_undos(undos, uncertain)
        return queue(job, transaction) if goes_on else []

    job = stores.states.change(action_id, "resolve", update)
    return catch_up(stores, action_id) if moved_on else job


def queue(job: JobState, transaction: Transaction) -> Sequence[Event]:
    """Reopen a job that has ended, to undo its effects. It then ends as it did before."""
    reopen_log(transaction, job.id, job.event_count)
    cause: Cause = "cancelled" if job.status == "cancelled" else "rejected" if job.phase == "rejected" else "failed"
    return [job.compensate(cause, cut_off=job.cut_off or (job.uncertain_outcome and not job.uncertain_effects))]


def _newest_first(stores: Stores, state_id: str) -> list[Receipt]:
    effects = [effect for effect in stores.ledger.undoable(state_id) if effect.undo_json]
    return sorted(effects, key=lambda effect: json.loads(effect.undo_json or "")["order"], reverse=True)


def _fork_that_keeps(stores: Stores, job: JobState, effects: list[Receipt]) -> str | None:
    """A fork that runs or has completed, and took one of these effects as done, or the child that performed it."""
    operation_ids = {effect.operation_id for effect in effects}
    some_are_childrens = any(effect.undo_by != job.id for effect in effects)
    forks = index.forks_of(stores.database, job.action_id)
    for row in forks:
        forks += index.forks_of(stores.database, row["action_id"])
        if row["status"] in ("running", "completed"):
            records = stores.records(fork := stores.states.brief(row["action_id"]))
            if any(record.ref in operation_ids and record.body.get("happened") for record in records):
                return fork.action_id
            keeps_map = any(record.kind == "wait" and record.ref == map_id_of(job, record.key) for record in records)
            if some_are_childrens and (keeps_map or family.keeps_children_of(stores.database, fork, job)):
                return fork.action_id
    return None
