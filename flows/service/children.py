"""Moving child jobs along: starting them in turn, stopping them with their parent, and ending the parent's wait.

Every step is worked out from the store, and may be taken by any process, at any time and more than once.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from crewledger.flows.model.children import IN_LINE, UNDER_WAY, UNDO_WAIT, Item, Map
from crewledger.flows.model.errors import Conflict, UnknownId
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.job_fields import Stop
from crewledger.flows.model.phases import WAITING
from crewledger.flows.model.principal import SYSTEM, acting_as
from crewledger.flows.model.views import JobError
from crewledger.flows.model.waits import Wait
from crewledger.flows.service import admission, compensation, recovery
from crewledger.flows.store import family_changes, waits
from crewledger.flows.store.family import Family, descendants, running_children, within
from crewledger.flows.store.stores import Stores
from crewledger.receipts import StoreError
from crewledger.receipts.db.database import Transaction

#: Children that one transaction starts, so that it holds up no other write for long.
_AT_A_TIME = 100


@dataclass
class _Rest:
    """What is left to do after the parent's transaction, since it involves the ledger."""

    to_reopen: list[tuple[Map, Item]] = field(default_factory=list)
    to_stop: list[str] = field(default_factory=list)
    woke_parent: bool = False


def advance_all(stores: Stores) -> list[str]:
    """Act on every noted change. Returns the action ids of the jobs that may have changed."""
    changed = []
    for parent in family_changes.parents(stores.database):
        # One job that cannot be read must not hold up the others.
        with suppress(StoreError):
            changed += advance(stores, parent)
    return changed


def advance_around(stores: Stores, job: JobState) -> None:
    """After an attempt, so that the next child need not wait for a poll. What fails here is left to that poll."""
    for parent in filter(None, [job.action_id if job.children else None, job.parent]):
        with suppress(StoreError):
            advance(stores, parent)


def advance(stores: Stores, parent: str) -> list[str]:
    rest = _Rest()

    def step(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
        nonlocal rest
        rest = _Rest()
        return _step(stores, rest, job, transaction)

    try:
        job = stores.states.change(parent, "children", step)
    except UnknownId:
        stores.database.write(partial(family_changes.take, parent=parent), lock_key=parent)
        return []
    with acting_as(SYSTEM):
        for action_id in rest.to_stop:
            with suppress(UnknownId):
                recovery.request_stop(stores, action_id, _stop_for_children(job) or "cancel", _reason(job))
    for own, item in rest.to_reopen:
        _reopen(stores, job, own, item)
    if rest.woke_parent:
        recovery.after_wait(stores, job)
    return [parent, *rest.to_stop, *(item.action_id for _, item in rest.to_reopen)]


def cancel_descendants(stores: Stores, job: JobState, actor: str) -> bool:
    """Cancel all that runs beneath a job that has been cancelled. False once no work but undoing is left there."""
    for action_id in descendants(stores.database, job.action_id, "running"):
        with suppress(UnknownId), acting_as(actor):
            if recovery.request_stop(stores, action_id, "cancel", _reason(job)).phase == "cancelling":
                # Its owner may have died.
                recovery.recover(stores, action_id, auto_resume=False)
    if job.status != "completed":
        _give_up_failed(stores, job, actor)
    advance_all(stores)
    # A child may have started one of its own before it was cancelled.
    left = map(stores.states.brief, descendants(stores.database, job.action_id, "running"))
    return any(not child.compensation for child in left)


def wait_before_undoing(stores: Stores, job: JobState) -> Wait | None:
    """Children that have not completed are undone before their parent. Returns the wait for them, if there are any."""
    _give_up_failed(stores, job, SYSTEM)
    if not (running := running_children(stores.database, job.action_id)):
        return None
    return Wait.of("jobs", UNDO_WAIT, step=None, crew_id=running[0]["crew_id"], count=len(running), due_at=None)


def _give_up_failed(stores: Stores, job: JobState, actor: str) -> None:
    """Nobody will resume the descendants that have failed, so they are undone, unless they await review."""
    for action_id in descendants(stores.database, job.action_id, "failed"):
        with suppress(UnknownId), acting_as(actor):
            if (child := stores.states.brief(action_id)).undoable and child.phase == "done":
                recovery.request_stop(stores, action_id, "cancel", _reason(job))


def _step(stores: Stores, rest: _Rest, job: JobState, transaction: Transaction) -> Sequence[Event] | None:
    family, before = Family(transaction, job), (job.children, job.spent())
    was_undoable, events = job.undoable, list[Event]()
    family.catch_up()
    family.save()
    if job.wait(UNDO_WAIT) and not running_children(within(transaction), job.action_id):
        events += waits.settle(job, transaction, UNDO_WAIT, True) or []
    elif job.undoable and not was_undoable and job.ends_for_good(job.stage):
        # A child ended just as its parent did, which so did not know that it had anything to undo.
        events += compensation.queue(job, transaction)
    is_unfinished = False
    for own in family.maps.values():
        # A job lists a wait again if its children change before it has read their outputs.
        wait = next((each for each in job.waiting_for if each.key.startswith(own.map_id)), None)
        if wait and not job.overdue():
            is_unfinished |= _fill(Stores(within(transaction), stores.ledger), family, own)
            rest.to_reopen += [(own, item) for item in family.items(own.map_id, "reopening")]
            if family.is_over(own):
                rest.woke_parent |= job.phase in WAITING
                events += waits.settle(job, transaction, wait.key, True) or []
        elif (stop := _stop_for_children(job)) not in (None, own.stopped):
            under_way = (family.child(item) for status in UNDER_WAY for item in family.items(own.map_id, status))
            at_work = (each for each in under_way if each and each.status == "running" and not each.compensation)
            running = [each.action_id for each in at_work if not each.stopping]
            rest.to_stop += running
            own.stopped = own.stopped if running else stop
    family.save()
    if is_unfinished or rest.to_reopen or rest.to_stop:
        family_changes.note(transaction, job.action_id)
    if job.parent and job.spent() != before[1]:
        family_changes.note(transaction, job.parent, job.action_id)
    return events if events or job.children != before[0] else None


def _fill(stores: Stores, family: Family, own: Map) -> bool:
    """Give their turn to as many children as the map's concurrency allows. True if more can have it at once."""
    free = own.concurrency - own.count(*UNDER_WAY)
    if free <= 0 or not own.count(*IN_LINE) or family.overspent(own):
        return False
    in_line = (item for status in IN_LINE for item in family.items(own.map_id, status, min(free, _AT_A_TIME)))
    for item in list(in_line)[: min(free, _AT_A_TIME)]:
        if item.status == "again":
            family.move(item, "reopening")
            continue
        try:
            admission.admit_child(stores, family.job, own.crew_id, item.action_id, family.input(item))
        except Conflict:
            item.error = JobError(type="Conflict", message="another job has taken its id", resumable=False)
        family.move(item, "failed" if item.error else "running")
    return own.count(*UNDER_WAY) < own.concurrency and bool(own.count(*IN_LINE))


def _reopen(stores: Stores, parent: JobState, own: Map, item: Item) -> None:
    """Resume a child, or fork the one that it goes on from. If that is refused, the child counts as failed again."""
    with suppress(Conflict, UnknownId), acting_as(SYSTEM):
        if item.fork_of and not stores.states.crew_of("action_id", item.action_id):
            if (source := stores.states.get(item.fork_of)).phase == "needs_review":
                admission.require_nothing_to_review(stores, source)
            with acting_as(parent.started_by[-1]):
                admission.fork(stores, item.fork_of, item.action_id, crews=parent.caller_crews, parent=parent)
        elif (child := stores.states.get(item.action_id)).phase == "cancelling":
            return
        elif (child.parent, child.attempt) == (parent.action_id, item.attempt) and child.can_be_resumed:
            # A person who resumes the parent has not thereby reviewed the child.
            if child.phase == "needs_review":
                admission.require_nothing_to_review(stores, child)
            admission.resume_seen(stores, child, in_bulk=own.in_bulk)

    def use_turn(job: JobState, transaction: Transaction) -> None:
        family = Family(transaction, job)
        if (now := family.item(item.action_id)) and (now.status, now.attempt) == ("reopening", item.attempt):
            family.update(now, turn_used=True)
            family.save()
            family_changes.note(transaction, job.action_id)

    with suppress(UnknownId):
        stores.states.change(parent.action_id, "children", use_turn)


def _stop_for_children(job: JobState) -> Stop | None:
    """Children end for good with a parent that does. One that can be resumed leaves them so, too."""
    if job.compensation:
        return "cancel"
    if job.stopping in ("timeout", "interrupt") and (job.status == "running" or job.can_be_resumed):
        return "interrupt"
    return "cancel" if job.stopping or not (job.status == "running" or job.can_be_resumed) else None


def _reason(parent: JobState) -> str:
    return f"the job {parent.action_id!r} above it has been stopped, or has ended"
