"""The ways in which a job gets into the queue: as a new one, as a fork, or by being resumed."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from crewledger.flows.engine.recovery import uncertainty
from crewledger.flows.model.children import map_id_of
from crewledger.flows.model.errors import Conflict, InvalidRequest, UnknownId
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.principal import SYSTEM, acting_as, current_actor
from crewledger.flows.model.request import Request, checked_action_id
from crewledger.flows.model.start_options import StartOptions
from crewledger.flows.service import compensation, forks, redo, replay_source
from crewledger.flows.service.access.decisions import Decisions
from crewledger.flows.store import signals, waits
from crewledger.flows.store.amp_hooks import save_hooks
from crewledger.flows.store.events import reopen_log
from crewledger.flows.store.family import Family
from crewledger.flows.store.records import write_records
from crewledger.flows.store.states import note_copy
from crewledger.flows.store.stores import Stores, audit_entry
from crewledger.flows.store.tasks import job_of_task
from crewledger.receipts import Receipt
from crewledger.receipts.db.database import Transaction, ordered_id


def admit(
    stores: Stores,
    request: Request,
    also: Callable[[Transaction], None] | None = None,
    *,
    crews: Sequence[str] | None = None,
) -> JobState:
    """Queue a job, or return the one that this same request started before. A new `run` is written with `also`.

    `crews` are those that the caller, and so the job's children, are limited to.
    """
    job = JobState(
        id=ordered_id(),
        action_id=_admissible(stores, request.action_id),
        crew_id=request.crew_id,
        operation=request.operation,
        request_hash=request.digest(),
        stream=request.stream,
        trace_context=request.trace_context,
        timeout_ms=request.timeout_ms or request.default_timeout_ms,
        clock=request.clock,
        options=request.options,
        attended=request.attended,
        caller_crews=None if crews is None else list(crews),
        has_amp_hooks=request.amp_hooks is not None,
    )
    if hooks := request.amp_hooks:
        return _insert(stores, job, request.input, lambda transaction: save_hooks(transaction, job.id, hooks))
    return _insert(
        stores, job, request.input, _copy_replay_source(stores, job, request) if job.operation == "replay" else also
    )


def admit_child(stores: Stores, parent: JobState, crew_id: str, action_id: str, inputs: dict[str, Any]) -> JobState:
    """A child is started in the name of its parent's caller. Its timeout counts only the time that it executes."""
    options = parent.options
    job = JobState(
        **parent.model_dump(include={"started_by", "caller_crews", "trace_context", "timeout_ms"}),
        id=ordered_id(),
        action_id=action_id,
        crew_id=crew_id,
        request_hash=Request(crew_id, action_id, {"parent": parent.id}, "child").digest(),
        parent=parent.action_id,
        depth=parent.depth + 1,
        clock="executing",
        options=StartOptions(priority=options.priority, concurrency_key=options.concurrency_key, tags=options.tags),
        attended=False,
    )
    with acting_as(parent.started_by[-1] if parent.started_by else SYSTEM):
        return _insert(stores, job, inputs)


def fork(
    stores: Stores,
    source_id: str,
    action_id: str | None = None,
    start: forks.Start = None,
    *,
    crews: Sequence[str] | None = None,
    parent: JobState | None = None,
) -> JobState:
    """Queue a new job that keeps the source's work before `start`, or all of it. It may be a `parent`'s child."""
    source = stores.states.get(source_id)
    receipts = _settled_receipts(stores, source)
    state_id = ordered_id()
    action_id = f"act_{state_id.replace('-', '')}" if action_id is None else checked_action_id(action_id)
    job = JobState(
        **source.model_dump(include={"crew_id", "operation", "stream", "timeout_ms", "clock", "started_by"}),
        id=state_id,
        action_id=action_id,
        request_hash=Request(source.crew_id, action_id, {source.id: start}, "fork").digest(),
        forked_from=source.action_id,
        options=source.options.model_copy(update={"start_at": None, "session_id": None}),
        attended=source.attended,
        caller_crews=source.caller_crews if crews is None else list(filter(source.may_reach, crews)),
        parent=parent.action_id if parent else None,
        depth=source.depth,
    )
    undone = compensation.undone_children(stores, source)
    records = forks.inherit(stores, receipts, start, source, job)
    rows = [record.row(job.id) for record in records]
    # A map that has returned is replayed from its record. Any other goes on from the children that it had.
    maps = [record.key for record in records if record.kind == "wait" and record.status in ("started", "raised")]

    def write(transaction: Transaction) -> None:
        write_records(transaction, rows)
        signals.copy(transaction, source.id, job.id)
        if source.children:
            theirs, own = Family(transaction, source), Family(transaction, job.model_copy())
            for key in maps:
                if (map_id := map_id_of(source, key)) in theirs.maps:
                    own.copy(theirs, map_id, map_id_of(job, key), undone)
            own.save()

    return _insert(stores, job, stores.states.input(source), write)


def resume(stores: Stores, action_id: str, *, accept_changes: bool = False) -> JobState:
    """Queue a failed job again, or one that waits to retry. Any other that is running or completed is left as it is."""
    return resume_seen(stores, stores.states.get(action_id), accept_changes=accept_changes)


def resume_seen(
    stores: Stores, seen: JobState, *, accept_changes: bool = False, in_bulk: bool = False, dry_run: bool = False
) -> JobState:
    """Nothing happens if the job has moved on since it was seen. `in_bulk` says that nobody has looked at it."""
    action_id = seen.action_id
    _require_journal(seen)
    if retry := seen.retry_wait:
        return seen if dry_run else _retry_now(stores, seen, retry.key, accept_changes)
    if seen.status in ("running", "completed"):
        return seen
    if (
        seen.compensation
        and not in_bulk
        and any(undo.status in ("pending", "failed") for undo in seen.compensation.undos)
    ):
        return compensation.undo(stores, action_id)
    if seen.compensation:
        raise Conflict(f"job {action_id!r} was undone and cannot be resumed; fork it or start a new action")
    if seen.status == "cancelled" or seen.phase == "rejected":
        ending = "cancelled" if seen.status == "cancelled" else "rejected"
        raise Conflict(f"job {action_id!r} was {ending} and cannot be resumed; fork it or start a new action")
    if open_receipts := uncertainty.uncertain([stores.ledger.get(receipt_id) for receipt_id in seen.stopped_by]):
        raise Conflict(uncertainty.unresolved(open_receipts).message)
    if in_bulk:
        require_nothing_to_review(stores, seen)
    if dry_run:
        return seen
    effects = uncertainty.listed(uncertainty.uncertain(stores.ledger.of_job(seen.id)))

    redone = [record.row(seen.id) for record in redo.after_corrections(stores.ledger, stores.records(seen))]

    # Approvals that were requested before the failure may have expired since; the next attempt asks anew.
    Decisions(stores).withdraw_all(seen)
    record, record_acceptance = audit_entry("resumed", seen), audit_entry("accepted_changes", seen)

    def reopen(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
        if (job.status, job.fence) != ("failed", seen.fence) or job.compensation:
            return None
        _require_journal(job)
        reopen_log(transaction, job.id, job.event_count)
        write_records(transaction, redone)
        record(transaction)
        if accept_changes:
            record_acceptance(transaction)
            job.accepted_through = job.attempt
            job.waived += [f"accepted {job.under_review}"] if job.under_review else []
        job.move("queued")
        job.finished_at = job.error = None
        job.uncertain_outcome, job.uncertain_effects, job.stopped_by = False, effects, []
        job.waived += filter(None, [job.under_review])
        job.under_review, job.stopping, job.no_progress_attempts = None, None, 0
        job.failed_tries, job.retries_spent = 0, False
        job.attended &= not in_bulk
        if job.children:
            Family(transaction, job).run_unfinished_again(in_bulk=in_bulk)
        return job.enter_queue()

    return stores.states.change(action_id, "resume", reopen)


def require_nothing_to_review(stores: Stores, job: JobState) -> None:
    """Refuse a failed job unless recovery after a crash could go on with it, so that resuming it waives nothing."""
    kind = job.error.type if job.error else ""
    # Resolving its effects is all the review that such a job needs, and one that was only interrupted needs none.
    is_reviewed = kind == "Interrupted" or (bool(job.stopped_by) and kind != "Restored")
    if job.under_review or (job.phase == "needs_review" and not is_reviewed):
        raise Conflict(f"job {job.action_id!r} needs review ({kind}); look at it, then resume it by itself")
    if reason := uncertainty.assess(stores.records(job), stores.ledger.of_job(job.id)).reason():
        raise Conflict(f"job {job.action_id!r} is resumed only by itself, as {reason}")


def _retry_now(stores: Stores, seen: JobState, key: str, accept_changes: bool) -> JobState:
    entries = [audit_entry(action, seen) for action in ("resumed", "accepted_changes")[: 1 + accept_changes]]

    def hurry(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
        if (events := waits.settle(job, transaction, key, None)) is not None:
            for record in entries:
                record(transaction)
            job.failed_tries = 0
            job.accepted_through = job.attempt if accept_changes else job.accepted_through
        return events

    return stores.states.change(seen.action_id, "resume", hurry)


def _admissible(stores: Stores, action_id: str) -> str:
    """An id imported from the reference sidecar may be one that a new job could not have."""
    try:
        return checked_action_id(action_id)
    except InvalidRequest:
        with suppress(UnknownId):
            return stores.states.get(action_id).action_id
        raise


def _copy_replay_source(stores: Stores, job: JobState, request: Request) -> Callable[[Transaction], None] | None:
    """The write that gives a job of the `replay` operation the outputs that it keeps. It is erased with its source."""
    # A repeated request gets its job, whatever has become of the task since.
    with suppress(UnknownId):
        stores.states.get(job.action_id, to_continue=True)
        return None
    task_id = request.input["task_id"].strip()
    source = stores.states.get(job_of_task(stores.database, job.crew_id, task_id))
    if any(receipt.undone for receipt in _settled_receipts(stores, source)):
        raise Conflict(f"job {source.action_id!r} was undone, so the outputs of its tasks no longer hold; fork it")
    job.started_by = list(source.started_by)
    row = (
        replay_source.find_source(source, stores.states.input(source), stores.records(source), task_id)
        .record()
        .row(job.id)
    )

    def write(transaction: Transaction) -> None:
        note_copy(transaction, job, source.action_id)
        write_records(transaction, [row])

    return write


def _settled_receipts(stores: Stores, source: JobState) -> list[Receipt]:
    """The receipts of a job that another can go on from: it has ended, has its journal, and nothing is uncertain."""
    if source.status == "running":
        raise Conflict(f"job {source.action_id!r} is running; go on from it once it has ended")
    _require_journal(source)
    receipts = stores.ledger.of_job(source.id)
    if open_receipts := uncertainty.uncertain(receipts + [stores.ledger.get(r) for r in source.stopped_by]):
        raise Conflict(uncertainty.unresolved(open_receipts).message)
    return receipts


def _insert(
    stores: Stores, job: JobState, caller_input: dict[str, Any], also: Callable[[Transaction], None] | None = None
) -> JobState:
    job.created_at = time.time()
    job.started_by = list(dict.fromkeys([*job.started_by, current_actor()]))
    record = audit_entry("started", job, subject=job.forked_from)

    def with_it(transaction: Transaction) -> None:
        record(transaction)
        if also:
            also(transaction)

    stored = stores.states.insert(job, caller_input, job.enter_queue(), with_it)
    if stored.request_hash != job.request_hash:
        raise Conflict(f"action {job.action_id!r} is bound to a different request; use a new action id")
    if stored.content_removed:
        raise Conflict(f"action {job.action_id!r} never runs again, and its outcome was {stored.content_removed}")
    return stored


def _require_journal(job: JobState) -> None:
    if not job.replayable:
        raise Conflict(f"the journal of job {job.action_id!r} is gone, so nothing can safely go on from it")
