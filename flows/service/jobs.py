"""Everything that happens to a job from outside its attempt. The server, the commands and `Runtime` share this."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from typing_extensions import Self

from crewledger.flows.engine import uncertainty
from crewledger.flows.model.errors import Conflict, InvalidRequest, UnknownId
from crewledger.flows.model.job import OWNED, Event, JobError, JobState, Stop
from crewledger.flows.model.principal import current_actor
from crewledger.flows.model.request import Request, checked_action_id, checked_note, require_one_of
from crewledger.flows.service import forks, replay_source
from crewledger.flows.service.access.decisions import Decisions
from crewledger.flows.service.maintenance.restore import hold_if_restored
from crewledger.flows.store.directory import open_directory
from crewledger.flows.store.events import StoredEvent, read_events, reopen_log
from crewledger.flows.store.pauses import Pauses, is_paused
from crewledger.flows.store.records import Record, read_records, write_records
from crewledger.flows.store.states import States, note_copy
from crewledger.flows.store.tasks import job_of_task
from crewledger.flows.store.tokens import Tokens
from crewledger.flows.store.waits import WAITING
from crewledger.receipts import Ledger, Receipt, audit
from crewledger.receipts.db.database import Database, Transaction, ordered_id, require_cluster_extra

MAX_BARREN_ATTEMPTS = 3


class Jobs:
    def __init__(self, database: Database, ledger: Ledger) -> None:
        self.database = database
        self.ledger = ledger
        self.states = States(database)
        self.decisions = Decisions(self.states, ledger, self.after_answer)
        self.pauses = Pauses(database)
        self.tokens = Tokens(database)

    @classmethod
    def open(cls, directory: Path) -> Self:
        return cls(*open_directory(directory))

    @classmethod
    def connect(cls, database_url: str, directory: Path | None = None, *, renew_leases: bool = True) -> Self:
        """Both stores in PostgreSQL. A `directory` holds this node's locks."""
        require_cluster_extra("psycopg")
        from crewledger.flows.store.postgres import open_postgres

        database, ledger = open_postgres(database_url, directory, renew_leases=renew_leases)
        hold_if_restored(jobs := cls(database, ledger), database)
        return jobs

    def close(self) -> None:
        self.database.close()
        self.ledger.close()

    def check(self) -> None:
        """Raise a StoreError unless both databases can be read, and written if the last write to one failed."""
        for database in (self.database, self.ledger.database):
            database.check()

    def find(self, any_id: str, *, to_continue: bool = False) -> JobState:
        """The job with this action id or state id."""
        for look_up in (partial(self.states.get, to_continue=to_continue), self.states.by_state_id):
            with suppress(UnknownId):
                return look_up(any_id.strip())
        raise UnknownId(f"no job has the action id or state id {any_id.strip()[:300]!r}")

    def events(self, job: JobState, cursor: int = 0, limit: int = 1_000_000_000) -> list[StoredEvent]:
        return read_events(self.database, job.id, cursor, limit)

    def records(self, job: JobState) -> list[Record]:
        return read_records(self.database, job.id)

    def admit(self, request: Request) -> JobState:
        """Queue a job, or return the one that this same request started before."""
        job = JobState(
            id=ordered_id(),
            action_id=self._admissible(request.action_id),
            crew_id=request.crew_id,
            operation=request.operation,
            request_hash=request.digest(),
            stream=request.stream,
            trace_context=request.trace_context,
            timeout_ms=request.timeout_ms or request.default_timeout_ms,
            clock=request.clock,
        )
        return self._insert(job, request.input, self._origin(job, request) if job.operation == "replay" else None)

    def claim(self, action_id: str, owner: str) -> JobState | None:
        """Begin the next attempt at a queued job, unless its crew is paused."""
        claimed = False

        def begin(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
            nonlocal claimed
            claimed = job.phase == "queued" and not job.overdue()
            if claimed and is_paused(transaction, job.crew_id):
                claimed = False
                return None
            if claimed and job.owner:
                # It was answered during a pause, and goes back to the attempt that waited.
                claimed = False
                job.wake()
                return []
            if claimed:
                job.begin_attempt(owner)
                return []
            return [job.time_out()] if job.phase == "queued" else None

        job = self.states.change(action_id, "claim", begin)
        return job if claimed else None

    def request_stop(self, action_id: str, why: Stop, reason: str | None = None) -> JobState:
        """Fence the job, so that no new call can begin. One that no attempt owns ends here and now."""
        checked_note(reason, "reason")

        def stop(job: JobState) -> Sequence[Event] | None:
            if job.status != "running" or job.phase == "cancelling" or (why == "timeout" and not job.overdue()):
                return None
            job.stopping, job.cancel_reason, job.deadline = why, reason, None
            if not job.owner:
                return [_stopped(job, in_doubt=False)]
            job.phase, job.waiting_for, job.held = "cancelling", [], None
            return [Event("cancelling", {"status": job.status, "cause": why})]

        job = self.states.get(action_id)
        # On this clock, time stood still when the attempt died. `recover` works out how much is left.
        if why == "timeout" and job.clock == "executing" and job.owner and not self.database.owners.alive(job.owner):
            return job
        audited = _audit("cancelled", job) if why == "cancel" else None
        stopped = self._take_over(job, "stop", stop, retry=True, also=audited)
        if audited and stopped.phase == "cancelling" and stopped.stopping != "cancel":
            stopped = self.states.change(action_id, "stop", partial(_cancel_instead, reason, audited))
        if job.phase not in OWNED and stopped.phase == "cancelling" and self.database.owners.dead(stopped.owner):
            # Its process ended while it was waiting, so no code was cut off at an unknown place.
            return self.finish_stop(action_id, cut_off=False, owner=stopped.owner)
        return stopped

    def may_still_act(self, job: JobState) -> bool:
        """Whether an effect of the job is in the hands of an owner that is not known to be dead."""
        owners = self.ledger.database.owners
        return any(receipt.owner and not owners.dead(receipt.owner) for receipt in self.ledger.of_job(job.id))

    def require_stopped(self, job: JobState) -> None:
        """Ending a job stops no tool on a node that has only fallen silent."""
        if job.uncertain_outcome and self.may_still_act(job):
            raise Conflict(f"job {job.action_id!r} can begin no new call, but a silent node may still run its tool")

    def finish_stop(self, action_id: str, *, cut_off: bool, owner: str | None = None) -> JobState:
        """End a job whose work has stopped. `cut_off` says that user code was killed, at no known place.

        The word of an `owner` that has lost the job counts for nothing: the attempt after it may still be at work.
        """
        job = self.states.get(action_id)
        if job.phase != "cancelling" or owner not in (None, job.owner):
            return job
        found = self._assess(job)

        def finish(job: JobState) -> Sequence[Event]:
            _name_effects(job, found)
            return [_stopped(job, in_doubt=cut_off and bool(found.code))]

        return self._take_over(job, "settle", finish)

    def recover(self, action_id: str, *, auto_resume: bool, planned: bool = False) -> JobState:
        """If the job's attempt has died, queue it again where that is provably safe, and otherwise fail it.

        A `planned` death is the work of a shutdown, and so no sign of a crash loop.
        """
        job = self.states.get(action_id)
        if job.phase in WAITING:
            self.decisions.catch_up()
            job = self.states.get(action_id)
        if job.held and self.database.owners.dead(job.owner):
            goes_on = job.held_for_step and not self._assess(job).error()
            job = self.states.change(action_id, "release", partial(_no_longer_held, job.owner, goes_on))
            auto_resume |= goes_on
        if job.phase not in OWNED or self.database.owners.alive(job.owner):
            return job
        if job.phase == "cancelling":
            return self.finish_stop(action_id, cut_off=True, owner=job.owner)
        if not self.database.owners.dead(job.owner):
            # A silent owner may wake and begin a step, so it is shut out of the journal before that is judged.
            silent, job = job, self._take_over(job, "fence", lambda _: [])
            if (job.attempt, job.phase) != (silent.attempt, silent.phase):
                return job
        self.ledger.raise_fence(job.id, job.fence + 1)
        found, died_at = self._assess(job), self._last_sign_of_life(job)

        def decide(job: JobState) -> Sequence[Event]:
            _name_effects(job, found)
            if error := found.error():
                return [job.fail(error, "needs_review", in_doubt=True)]
            if planned:
                job.barren_attempts = 0
            if job.barren_attempts >= MAX_BARREN_ATTEMPTS:
                message = f"{job.barren_attempts} attempts in a row died without recording anything new"
                return [job.fail(JobError(type="CrashLoop", message=message), "needs_review")]
            if not auto_resume:
                message = "the process that ran the job died; resume the job to go on"
                return [job.fail(JobError(type="Interrupted", message=message), "needs_review")]
            job.set_aside("queued", since=died_at)
            return []

        return self._take_over(job, "recover", decide)

    def after_answer(self, job: JobState) -> JobState:
        """An answer gives a held job back to its owner. If that has ended, the job is judged here and now."""
        if job.phase == "executing" and self.database.owners.dead(job.owner):
            return self.recover(job.action_id, auto_resume=True)
        return job

    def resume(self, action_id: str) -> JobState:
        """Queue a failed job again. One that is running or completed is returned as it is."""
        _require_journal(seen := self.states.get(action_id))
        if seen.status in ("running", "completed"):
            return seen
        if seen.status == "cancelled" or seen.phase == "rejected":
            ending = "cancelled" if seen.status == "cancelled" else "rejected"
            raise Conflict(f"job {action_id!r} was {ending} and cannot be resumed; fork it or start a new action")
        if open_receipts := uncertainty.uncertain([self.ledger.get(receipt_id) for receipt_id in seen.stopped_by]):
            raise Conflict(uncertainty.unresolved(open_receipts).message)
        effects = uncertainty.listed(uncertainty.uncertain(self.ledger.of_job(seen.id)))

        # Requests from before the failure may have lapsed since; the next attempt asks anew.
        self.decisions.withdraw_all(seen)
        record = _audit("resumed", seen)

        def reopen(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
            if (job.status, job.fence) != ("failed", seen.fence):
                return None
            _require_journal(job)
            reopen_log(transaction, job.id, job.event_count)
            record(transaction)
            job.status, job.phase, job.finished_at, job.error = "running", "queued", None, None
            job.uncertain_outcome, job.uncertain_effects, job.stopped_by = False, effects, []
            job.waived += filter(None, [job.under_review])
            job.under_review, job.stopping, job.barren_attempts = None, None, 0
            job.start_clock()
            return [_queued(job)]

        return self.states.change(action_id, "resume", reopen)

    def fork(self, source_id: str, action_id: str | None = None, from_step: str | None = None) -> JobState:
        """Queue a new lineage that keeps the source's work before `from_step`, or all of it."""
        source = self.states.get(source_id)
        receipts = self._settled_receipts(source)
        state_id = ordered_id()
        action_id = f"act_{state_id.replace('-', '')}" if action_id is None else checked_action_id(action_id)
        job = JobState(
            **source.model_dump(include={"crew_id", "operation", "stream", "timeout_ms", "clock", "started_by"}),
            id=state_id,
            action_id=action_id,
            request_hash=Request(source.crew_id, action_id, {source.id: from_step}, "fork").digest(),
            forked_from=source.action_id,
        )
        records = forks.inherit(self.records(source), receipts, from_step, source, job)
        rows = [record.row(job.id) for record in records]
        return self._insert(job, self.states.input(source), lambda transaction: write_records(transaction, rows))

    def resolve(
        self, receipt_id: str, outcome: Literal["applied", "not_applied"], result: Any = None, note: str | None = None
    ) -> Receipt:
        """Settle an uncertain effect, and take it off the jobs that list it."""
        require_one_of(outcome, ("applied", "not_applied"), "outcome")
        receipt = self.ledger.resolve(receipt_id, outcome, result, checked_note(note, "a note"), actor=current_actor())

        def strike(job: JobState, _: Transaction) -> Sequence[Event] | None:
            rest = [effect for effect in job.uncertain_effects if effect.receipt_id != receipt.receipt_id]
            # An attempt reads the ledger when it ends.
            if job.phase in OWNED or rest == job.uncertain_effects:
                return None
            job.uncertain_effects = rest
            return []

        for action_id in self.states.in_doubt_of(receipt.receipt_id):
            # It may have been archived since.
            with suppress(UnknownId):
                self.states.change(action_id, "resolve", strike)
        return receipt

    def _admissible(self, action_id: str) -> str:
        """An id imported from the reference sidecar may be one that a new job could not have."""
        try:
            return checked_action_id(action_id)
        except InvalidRequest:
            with suppress(UnknownId):
                return self.states.get(action_id).action_id
            raise

    def _origin(self, job: JobState, request: Request) -> Callable[[Transaction], None] | None:
        """The write that gives a new `replay` the outputs that it keeps. Like a fork, it is erased with its source."""
        # A repeated request gets its job, whatever has become of the task since.
        with suppress(UnknownId):
            self.states.get(job.action_id, to_continue=True)
            return None
        task_id = request.input["task_id"].strip()
        source = self.states.get(job_of_task(self.database, job.crew_id, task_id))
        self._settled_receipts(source)
        job.started_by = list(source.started_by)
        row = (
            replay_source.origin_in(source, self.states.input(source), self.records(source), task_id)
            .record()
            .row(job.id)
        )

        def write(transaction: Transaction) -> None:
            note_copy(transaction, job, source.action_id)
            write_records(transaction, [row])

        return write

    def _settled_receipts(self, source: JobState) -> list[Receipt]:
        """The receipts of a job that another can go on from: it has ended, has its journal, and nothing is in doubt."""
        if source.status == "running":
            raise Conflict(f"job {source.action_id!r} is running; go on from it once it has ended")
        _require_journal(source)
        receipts = self.ledger.of_job(source.id)
        if open_receipts := uncertainty.uncertain(receipts + [self.ledger.get(r) for r in source.stopped_by]):
            raise Conflict(uncertainty.unresolved(open_receipts).message)
        return receipts

    def _insert(
        self, job: JobState, caller_input: dict[str, Any], also: Callable[[Transaction], None] | None = None
    ) -> JobState:
        job.created_at = time.time()
        job.start_clock()
        job.started_by = list(dict.fromkeys([*job.started_by, current_actor()]))
        record = _audit("started", job, subject=job.forked_from)

        def with_it(transaction: Transaction) -> None:
            record(transaction)
            if also:
                also(transaction)

        stored = self.states.insert(job, caller_input, [_queued(job)], with_it)
        if stored.request_hash != job.request_hash:
            raise Conflict(f"action {job.action_id!r} is bound to a different request; use a new action id")
        if stored.content_removed:
            raise Conflict(f"action {job.action_id!r} never runs again, and its outcome was {stored.content_removed}")
        return stored

    def _assess(self, job: JobState) -> uncertainty.Doubt:
        return uncertainty.assess(self.records(job), self.ledger.of_job(job.id))

    def _last_sign_of_life(self, job: JobState) -> float | None:
        if job.deadline is None or job.seconds_left is None:
            return None
        began = job.deadline - job.seconds_left
        return max([began, *(record.finished_at or record.started_at for record in self.records(job))])

    def _take_over(
        self,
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
            self.ledger.raise_fence(seen.id, seen.fence + 1)
        moved_on = False

        def transition(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
            nonlocal moved_on
            moved_on = (job.fence, job.phase) != (seen.fence, seen.phase)
            job.fence += not moved_on
            events = None if moved_on else decide(job)
            if also and events is not None:
                also(transaction)
            return events

        job = self.states.change(seen.action_id, step, transition)
        return self._take_over(job, step, decide, retry=True, also=also) if moved_on and retry else job


def _audit(action: str, job: JobState, subject: str | None = None) -> Callable[[Transaction], None]:
    return partial(
        audit.record,
        actor=current_actor(),
        action=action,
        action_id=job.action_id,
        crew_id=job.crew_id,
        subject=subject,
    )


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


def _queued(job: JobState) -> Event:
    return Event("queued", {"status": job.status, "operation": job.operation})


def _stopped(job: JobState, *, in_doubt: bool) -> Event:
    if job.stopping == "interrupt":
        error = JobError(type="Interrupted", message="its caller stopped the job; resume it to go on")
        return job.fail(error, in_doubt=in_doubt)
    return job.cancel(in_doubt=in_doubt) if job.stopping == "cancel" else job.time_out(in_doubt=in_doubt)


def _name_effects(job: JobState, found: uncertainty.Doubt) -> None:
    job.uncertain_effects = uncertainty.listed(found.effects)
    job.stopped_by = [receipt.receipt_id for receipt in found.blocking]


def _require_journal(job: JobState) -> None:
    if not job.replayable:
        raise Conflict(f"the journal of job {job.action_id!r} is gone, so nothing can safely go on from it")
