"""One attempt at a job: it opens the journal, runs the operation, and tells the action Flow how that has ended."""

from __future__ import annotations

import contextvars
import logging
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NoReturn, ParamSpec

from crewledger.flows.engine import output, retries, spans
from crewledger.flows.engine.calls import outcomes
from crewledger.flows.engine.failures import chain, classify, deciding
from crewledger.flows.engine.journal.recorder import Recorder
from crewledger.flows.engine.journal.undo_records import journal_for
from crewledger.flows.engine.memory.watch import Memory
from crewledger.flows.engine.recovery import uncertainty
from crewledger.flows.engine.scopes.boundary import Observer
from crewledger.flows.engine.scopes.control import TAKEN, UNCHECKED, Control, Halt
from crewledger.flows.engine.scopes.drift import first_unreached
from crewledger.flows.engine.scopes.run import Run, label
from crewledger.flows.engine.scopes.scope import Scope, root_scope
from crewledger.flows.engine.scopes.slots import Slots
from crewledger.flows.engine.waiter import Waiter
from crewledger.flows.model.children import ChildFailed
from crewledger.flows.model.errors import Refusal
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.phases import WORKING
from crewledger.flows.model.views import JobError
from crewledger.flows.model.waits import Wait
from crewledger.flows.store.stores import Stores
from crewledger.receipts import Receipt, StoreError
from crewledger.receipts.support.errors import Fenced

log = logging.getLogger("crewledger")

#: Items of a batch that execute at once where no server shares out the slots.
_OWN_SLOTS = 4
P = ParamSpec("P")

#: How an attempt can end. Each but "taken" has a listener in the action Flow.
Ending = Literal["completed", "failed", "needs_review", "rejected", "waiting", "queued", "compensated", "taken"]
#: The work of an operation. It is given the run's root scope and the job's input, and returns the job's output.
Body = Callable[[Scope, dict[str, Any]], dict[str, Any]]


class Attempt:
    #: The token under which this attempt holds its job.
    owner = ""
    #: The user's code runs in this context, so that it sees nothing of the action Flow around it.
    user_context: contextvars.Context
    #: `conclude` sets those of these that go with its ending.
    output: dict[str, Any]
    error: JobError
    waits: list[Wait]
    #: For a waiting job that must go through recovery once its wait is over: this attempt's owner, by then dead.
    owner_to_recover: str | None = None

    def __init__(
        self,
        stores: Stores,
        action_id: str,
        *,
        control: Control | None = None,
        on_events: Callable[[], None] = lambda: None,
        observer: Observer | None = None,
        slots: Slots | None = None,
        on_held: Callable[[], None] = lambda: None,
        on_throttled: Callable[[], None] = lambda: None,
        ask_for_slot: Callable[[], None] | None = None,
    ) -> None:
        self.stores, self.action_id, self.on_events = stores, action_id, on_events
        self.control = control or Control()
        self.waiter = self.control.waiter = Waiter(stores, self.control, on_held, on_throttled, ask_for_slot)
        self.slots = slots or Slots(_OWN_SLOTS)
        self.waiter.throttle.on_idle = self.slots.give_back_early
        self.claimed = False
        #: The state that the attempt ended with, once that is stored.
        self.saved: JobState | None = None
        self._log = logging.LoggerAdapter(log, {"action_id": action_id})
        self._observer = observer
        self._run: Run
        self._outcome: dict[str, Any] | BaseException

    def open(self, job: JobState, *, dry: bool = False) -> None:
        """Load the journal and the input of the job that has just been claimed."""
        self.claimed = True
        fresh = job.attempt == 1 and not job.forked_from
        records = [] if fresh else self.stores.records(job)
        recorder = Recorder(self.stores.states, job, self.on_events, lambda: self.control.stop(TAKEN))
        if dry:
            recorder.write = lambda *_: None
        journal = journal_for(job, records, [] if fresh else self.stores.ledger.of_job(job.id))
        if job.attempt > 1 and not job.compensation:
            cut_short = [r.ref for r in records if r.kind == "model" and r.status == "started" and r.attempt]
            recorder.emit("resumed", {"status": job.status, "attempt": job.attempt, "discard": cut_short})
        self._input = self.stores.states.input(job)
        self._run = Run(recorder, journal, self.stores.ledger, self.control, Memory(), self._observer)
        self._run.is_dry, self._run.states = dry, self.stores.states

    def perform(self, body: Body) -> None:
        self.user_context.run(self._trace, body)

    def dry_run(self, job: JobState, body: Body) -> JobError | None:
        """Replay an unclaimed job up to its first new call, writing nothing. Returns what would stop it before."""
        job = job.model_copy(deep=True, update={"phase": "executing", "attempt": job.attempt + 1, "deadline": None})
        self.open(job, dry=True)
        run = self._run
        contextvars.copy_context().run(self._perform, body)
        halt, outcome = self.control.halt, self._outcome
        self.control.stop(TAKEN)
        if halt is None and isinstance(outcome, BaseException):
            return JobError(type=label(type(outcome).__name__), message=run.scrub(str(outcome))[:1000])
        if halt and halt.error and halt.error.type == UNCHECKED:
            records = list(run.journal.records.values())
            return halt.error if any(record.finished and first_unreached(run, record) for record in records) else None
        return halt.error if halt else None

    def conclude(self) -> Ending:
        """Stop the run, and say how it has ended."""
        run, halt, outcome = self._run, self.control.halt, self._outcome
        # Threads that outlive the job may begin nothing more.
        self.control.stop(TAKEN)
        self.waiter.close()
        if halt is TAKEN:
            return "taken"
        if run.job.compensation:
            self.waits = halt.waiting_for if halt else []
            return "waiting" if self.waits else "queued" if halt else "compensated"
        receipts = uncertainty.uncertain(self.stores.ledger.of_job(run.job.id)) if run.journal.holds_effects else []
        if not halt and not isinstance(outcome, BaseException):
            receipts = [receipt for receipt in receipts if not uncertainty.stayed_in_process(receipt, run.journal)]
        error: JobError | None
        with run.lock:
            run.job.uncertain_effects = uncertainty.listed([*receipts, *(halt.receipts if halt else ())])
            if halt:
                return self._stopped(halt)
            if isinstance(outcome, BaseException):
                ending, error = self._raised(outcome, receipts), self.error
            else:
                ending, error, self.output = "completed", None, outcome
        if ending == "failed" and isinstance(outcome, BaseException) and isinstance(deciding(outcome), ChildFailed):
            # The children have had their own retries, and have counted towards their own crew's pause.
            return ending
        self._cool_off_if_failing(error)
        return self._retry_or_fail(outcome) if ending == "failed" and isinstance(outcome, BaseException) else ending

    def end(self, change: Callable[P, Event], *args: P.args, **kwargs: P.kwargs) -> None:
        """Change the job's state and add the event that says so. No write can have one without the other."""
        with self._run.lock:
            event = change(*args, **kwargs)
            self._run.recorder.emit(event.name, event.data)

    def save(self, state: JobState, step: str) -> None:
        """Store the state that an ending has left. While the job executes, its claim and its calls do the saving."""
        if not self.claimed or state.phase in WORKING:
            return
        self._run.boundary("before-settle")
        with suppress(Fenced, StoreError):
            self._run.recorder.save(step, state)
            self.saved = state
            facts = state.model_dump(include={"action_id", "crew_id", "attempt", "status", "phase"})
            log.info("job %r is %s (%s)", state.action_id, state.status, state.phase, extra=facts)

    def raise_if_store_failed(self) -> None:
        if isinstance(lost := self._run.recorder.lost, StoreError):
            raise lost

    def _trace(self, body: Body) -> None:
        with spans.traced(self._run) as span:
            self._perform(body)
            if isinstance(self._outcome, BaseException) and not self.control.halt:
                spans.mark_failed(span, type(self._outcome).__name__)

    def _perform(self, body: Body) -> None:
        run, pid = self._run, os.getpid()
        try:
            with root_scope(run) as scope:
                self._outcome = output.checked(body(scope, self._input))
                if run.job.overdue():
                    self.control.stop(TAKEN)
        except BaseException as error:
            self._outcome = error
        if os.getpid() != pid:
            _exit_child(self._outcome)
        self.control.wait_for_calls()
        run.recorder.close()

    def _stopped(self, halt: Halt) -> Ending:
        job = self._run.job
        if halt.error:
            job.stopped_by, job.under_review = [receipt.receipt_id for receipt in halt.receipts], halt.waiver
            self._log.warning("job %r stopped: %s", self.action_id, halt.error.message)
            self.error = halt.error
            return halt.phase if halt.phase in ("needs_review", "rejected") else "failed"
        self.waits = halt.waiting_for
        own = (record for record in self._run.journal.records.values() if record.attempt == job.attempt)
        if any(not record.finished and not record.repeatable for record in own):
            self.owner_to_recover = self.owner
        return "waiting" if self.waits else "queued"

    def _raised(self, outcome: BaseException, uncertain: list[Receipt]) -> Ending:
        run = self._run
        name = label(type(outcome).__name__)
        run.note("failure", **outcomes.raised(run, outcome))
        # Frames without their lines or the message: the log may hold no text of the user's.
        frames = "".join(
            f"\n  {f.filename}:{f.lineno} in {f.name}" for f in traceback.extract_tb(outcome.__traceback__)[-6:]
        )
        self._log.error("job %r raised %s%s", self.action_id, name, frames)
        causes = {run.effect_errors[id(error)][1] for error in chain(outcome) if id(error) in run.effect_errors}
        if blocking := [receipt for receipt in uncertain if receipt.operation_id in causes and not receipt.recoverable]:
            run.job.stopped_by = [receipt.receipt_id for receipt in blocking]
            self.error = uncertainty.unresolved(blocking).model_copy(update={"type": name})
            return "needs_review"
        message = (
            str(outcome) if isinstance(outcome, Refusal) else f"the job raised {name}; its timeline has the details"
        )
        self.error = JobError(type=name, message=message, failure_class=classify(outcome))
        if isinstance(cause := deciding(outcome), ChildFailed):
            self.error = self.error.model_copy(update={"message": str(cause), "resumable": cause.resumable})
        if expired := run.expired_waits.get(id(outcome)):
            # The code has said how long to wait, so only a person may give it longer.
            self.error = JobError(type=name, message=str(outcome), failure_class="permanent")
            expired[1].body["failed_job"] = True
            run.recorder.put(expired[1])
        return "failed"

    def _retry_or_fail(self, raised: BaseException) -> Ending:
        try:
            planned = retries.plan(self.stores, self._run, raised, self.error)
        except (Fenced, StoreError) as error:
            self._run.recorder.lose(error)
            return "taken"
        if isinstance(planned, JobError):
            self.error = planned
            return "failed"
        self.waits = [planned]
        return "waiting"

    def _cool_off_if_failing(self, error: JobError | None) -> None:
        """Before the ending is saved, so that the pause is in force when the next job is claimed."""
        job, policy = self._run.job, self._run.limits.policy
        if policy.pause_after is None:
            return
        # The job's own ending matters more, and its write will meet the same trouble.
        with suppress(StoreError):
            if error is None:
                self.stores.pauses.count_success(job.crew_id)
            elif error.failure_class == "transient":
                self.stores.pauses.count_failure(job.crew_id, limit=policy.pause_after, seconds=policy.pause_seconds)


def _exit_child(outcome: object) -> NoReturn:
    """End a process that the job forked and that has left the user's code. What follows is the parent's to do."""
    code = outcome.code if isinstance(outcome, SystemExit) else isinstance(outcome, BaseException)
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(int(code or 0) if isinstance(code, int | None) else 1)
