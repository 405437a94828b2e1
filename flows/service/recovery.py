"""Who has a job: claiming it, stopping it, and taking it over from an attempt that has died."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from crewledger.flows.engine.journal.undo_records import is_undo
from crewledger.flows.engine.recovery import uncertainty
from crewledger.flows.model.errors import Conflict
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.job_fields import Stop
from crewledger.flows.model.phases import OWNED, WAITING
from crewledger.flows.model.plans import ConcurrencyLimits
from crewledger.flows.model.request import checked_note
from crewledger.flows.model.views import JobError
from crewledger.flows.service import compensation
from crewledger.flows.store.queue import may_execute
from crewledger.flows.store.stores import Stores, audit_entry
from crewledger.receipts.db.database import Transaction

#: So many attempts in a row may die without recording anything new, before the job stops for review.
MAX_ATTEMPTS_WITHOUT_PROGRESS = 3


def claim(
    stores: Stores, action_id: str, owner: str, limits_of: Callable[[str], ConcurrencyLimits | None] = lambda _: None
) -> JobState | None:
    """Begin the next attempt at a queued job, unless a pause, a limit of its crew or its session holds it."""
    claimed = False

    def begin(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
        nonlocal claimed
        claimed = job.phase == "queued" and not job.overdue()
        if claimed and not may_execute(transaction, job, limits := limits_of(job.crew_id)):
            claimed = False
            return None
        if claimed and job.owner:
            # It was answered while it could not go on, and goes back to the attempt that waited.
            claimed = False
            job.wake()
            return []
        if claimed:
            job.begin_attempt(owner)
            job.concurrency_limits = limits
            # The release in memory, which an upgrade of the files does not change.
            if (release := getattr(sys.modules.get("crewai"), "__version__", None)) and [
                release
            ] != job.crewai_versions[-1:]:
                job.crewai_versions = [*job.crewai_versions, release]
            return []
        return [job.time_out()] if job.phase == "queued" else None

    job = stores.states.change(action_id, "claim", begin)
    return job if claimed else None


def request_stop(stores: Stores, action_id: str, why: Stop, reason: str | None = None) -> JobState:
    """Fence the job, so that no new call can begin. One that no attempt owns ends at once."""
    checked_note(reason, "reason")

    def stop(job: JobState) -> Sequence[Event] | None:
        if job.compensation:
            return None
        if job.status != "running" or job.phase == "cancelling" or (why == "timeout" and not job.overdue()):
            return None
        job.stopping, job.cancel_reason, job.deadline = why, reason, None
        if not job.owner:
            return [_stopped(job, uncertain=False)]
        job.move("cancelling")
        job.waiting_for, job.held = [], None
        return [Event("cancelling", {"status": job.status, "cause": why})]

    job = stores.states.get(action_id)
    if why == "cancel" and job.status == "failed" and job.undoable and not job.compensation:
        with suppress(Conflict):
            return compensation.undo(stores, action_id)
    # The executing clock stopped when the attempt died. `recover` works out how much is left.
    if why == "timeout" and job.clock == "executing" and job.owner and not stores.database.owners.alive(job.owner):
        return job
    audited = audit_entry("cancelled", job) if why == "cancel" else None
    stopped = _take_over(stores, job, "stop", stop, retry=True, also=audited)
    if audited and stopped.phase == "cancelling" and stopped.stopping != "cancel":
        stopped = stores.states.change(action_id, "stop", partial(_cancel_instead, reason, audited))
    if job.phase not in OWNED and stopped.phase == "cancelling" and stores.database.owners.dead(stopped.owner):
        # Its process ended while it was waiting, so no code was cut off at an unknown place.
        return finish_stop(stores, action_id, cut_off=False, owner=stopped.owner)
    return stopped


def finish_stop(stores: Stores, action_id: str, *, cut_off: bool, owner: str | None = None) -> JobState:
    """End a job whose work has stopped. `cut_off` says that user code was killed, at no known place.

    Nothing happens if `owner` has lost the job, since the attempt after it may still be at work.
    """
    job = stores.states.get(action_id)
    if job.phase != "cancelling" or owner not in (None, job.owner):
        return job
    found = _assess(stores, job)

    def finish(job: JobState) -> Sequence[Event]:
        _name_effects(job, found)
        return [_stopped(job, uncertain=cut_off and bool(found.code))]

    return _take_over(stores, job, "settle", finish)


def may_still_act(stores: Stores, job: JobState) -> bool:
    """Whether an effect of the job is in the hands of an owner that is not known to be dead."""
    owners = stores.ledger.database.owners
    effects = (receipt for receipt in stores.ledger.of_job(job.id) if not is_undo(receipt.call_key))
    return any(receipt.owner and not owners.dead(receipt.owner) for receipt in effects)


def recover(
    stores: Stores,
    action_id: str,
    *,
    auto_resume: bool,
    planned: bool = False,
    catch_up: Callable[[], object] | None = None,
) -> JobState:
    """If the job's attempt has died, queue it again where that is provably safe, and otherwise fail it.

    A `planned` death is the work of a shutdown, and so no sign of a crash loop.
    `catch_up` is called first for a job that waits, to deliver any outcome of an approval that it has missed.
    """
    job = stores.states.get(action_id)
    if job.phase in WAITING and catch_up:
        catch_up()
        job = stores.states.get(action_id)
    if job.held and stores.database.owners.dead(job.owner):
        goes_on = job.held_for_step and not _assess(stores, job).error()
        job = stores.states.change(action_id, "release", partial(_no_longer_held, job.owner, goes_on))
        auto_resume |= goes_on
    if job.phase not in OWNED or stores.database.owners.alive(job.owner):
        return job
    if job.phase == "cancelling":
        return finish_stop(stores, action_id, cut_off=True, owner=job.owner)
    if not stores.database.owners.dead(job.owner):
        # An owner that is only silent may wake and begin a step, so fence it before reading its journal.
        silent, job = job, _take_over(stores, job, "fence", lambda _: [])
        if (job.attempt, job.phase) != (silent.attempt, silent.phase):
            return job
    stores.ledger.raise_fence(job.id, job.fence + 1)
    if job.phase == "compensating":
        return _recover_compensation(stores, job, planned=planned)
    found, died_at = _assess(stores, job), _last_activity(stores, job)

    def decide(job: JobState) -> Sequence[Event]:
        _name_effects(job, found)
        if error := found.error():
            return [job.fail(error, "needs_review", uncertain=bool(found.code))]
        if planned:
            job.no_progress_attempts = 0
        if job.no_progress_attempts >= MAX_ATTEMPTS_WITHOUT_PROGRESS:
            message = f"{job.no_progress_attempts} attempts in a row died without recording anything new"
            return [job.fail(JobError(type="CrashLoop", message=message), "needs_review")]
        if not auto_resume:
            message = "the process that ran the job died; resume the job to go on"
            return [job.fail(JobError(type="Interrupted", message=message), "needs_review")]
        job.requeue(stopped_at=died_at or time.time())
        return []

    return _take_over(stores, job, "recover", decide)


def after_wait(stores: Stores, job: JobState) -> JobState:
    """Settling a wait gives a job back to its owner. If that owner has died, recover the job now."""
    if job.phase == "executing" and stores.database.owners.dead(job.owner):
        return recover(stores, job.action_id, auto_resume=True)
    return job


def _recover_compensation(stores: Stores, seen: JobState, *, planned: bool) -> JobState:
    """Undoing always goes on by itself, since each undo has a receipt that keeps it from being repeated."""
    progress = compensation.progress(stores, seen)

    def decide(job: JobState) -> Sequence[Event]:
        if job.no_progress_attempts >= MAX_ATTEMPTS_WITHOUT_PROGRESS and not planned:
            return [job.end_compensation(*progress)]
        job.requeue(stopped_at=time.time())
        return []

    return _take_over(stores, seen, "recover", decide)


def _assess(stores: Stores, job: JobState) -> uncertainty.Assessment:
    return uncertainty.assess(stores.records(job), stores.ledger.of_job(job.id))


def _last_activity(stores: Stores, job: JobState) -> float | None:
    if job.deadline is None or job.seconds_left is None:
        return None
    began = job.deadline - job.seconds_left
    return max([began, *(record.finished_at or record.started_at for record in stores.records(job))])


def _take_over(
    stores: Stores,
    seen: JobState,
    step: str,
    decide: Callable[[JobState], Sequence[Event] | None],
    *,
    retry: bool = False,
    also: Callable[[Transaction], None] | None = None,
) -> JobState:
    """Change a job that is still as it was seen, raising its fence: in the ledger first, then in the store."""
    if decide(seen.model_copy()) is None:
        return seen
    if seen.owner and seen.phase != "cancelling":
        stores.ledger.raise_fence(seen.id, seen.fence + 1)
    moved_on = False

    def transition(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
        nonlocal moved_on
        moved_on = (job.fence, job.phase) != (seen.fence, seen.phase)
        job.fence += not moved_on
        events = None if moved_on else decide(job)
        if also and events is not None:
            also(transaction)
        return events

    job = stores.states.change(seen.action_id, step, transition)
    return _take_over(stores, job, step, decide, retry=True, also=also) if moved_on and retry else job


def _cancel_instead(
    reason: str | None, audited: Callable[[Transaction], None], job: JobState, transaction: Transaction
) -> Sequence[Event] | None:
    """A timeout or an interrupt would leave the job resumable, so a cancel overrules one that is still under way."""
    if job.phase != "cancelling" or job.stopping == "cancel":
        return None
    job.stopping, job.cancel_reason = "cancel", reason
    audited(transaction)
    return [Event("cancelling", {"status": job.status, "cause": "cancel"})]


def _no_longer_held(dead_owner: str | None, goes_on: bool, job: JobState, _: Transaction) -> Sequence[Event] | None:
    if job.owner != dead_owner:
        return None
    job.held = None
    if goes_on and job.phase in WAITING:
        job.wake()
    return []


def _stopped(job: JobState, *, uncertain: bool) -> Event:
    if job.stopping == "interrupt":
        error = JobError(type="Interrupted", message="its caller stopped the job; resume it to go on")
        return job.fail(error, uncertain=uncertain)
    return job.cancel(uncertain=uncertain) if job.stopping == "cancel" else job.time_out(uncertain=uncertain)


def _name_effects(job: JobState, found: uncertainty.Assessment) -> None:
    job.uncertain_effects = uncertainty.listed(found.effects)
    job.stopped_by = [receipt.receipt_id for receipt in found.blocking]
