"""One attempt at a job, from its claim to its last write. The action Flow calls these in order."""

from __future__ import annotations

import contextvars
import logging
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from crewledger.flows import output, seams, spans
from crewledger.flows.engine import outcomes, uncertainty
from crewledger.flows.engine.boundary import Observer
from crewledger.flows.engine.control import TAKEN, Control, Halt
from crewledger.flows.engine.journal import Journal
from crewledger.flows.engine.recorder import Recorder
from crewledger.flows.engine.run import Run, label
from crewledger.flows.failures import chain, classify
from crewledger.flows.model.errors import Refusal, UnknownId
from crewledger.flows.model.job import Event, JobError, JobState
from crewledger.flows.operations.slots import Slots
from crewledger.flows.operations.work import Operation, Work
from crewledger.flows.registry.entries import Registry
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.store import waits
from crewledger.flows.waiter import Waiter
from crewledger.receipts import Receipt, StoreError
from crewledger.receipts.errors import Fenced

log = logging.getLogger("crewledger")

#: Items of a batch that execute at once where no server shares out the slots.
_OWN_SLOTS = 4


class Attempt:
    def __init__(
        self,
        jobs: Jobs,
        registry: Registry,
        action_id: str,
        *,
        control: Control | None = None,
        on_events: Callable[[], None] = lambda: None,
        observer: Observer | None = None,
        slots: Slots | None = None,
        on_held: Callable[[], None] = lambda: None,
        ask_for_slot: Callable[[], None] | None = None,
    ) -> None:
        self.jobs, self.registry, self.action_id = jobs, registry, action_id
        self.control = control or Control()
        self.waiter = self.control.waiter = Waiter(jobs, self.control, on_held, ask_for_slot)
        self.slots = slots or Slots(_OWN_SLOTS)
        self.claimed = False
        #: The token under which this attempt holds its job.
        self.owner: str | None = None
        self._log = logging.LoggerAdapter(log, {"action_id": action_id})
        self._on_events, self._observer = on_events, observer
        self._run: Run
        self._outcome: dict[str, Any] | BaseException
        self._unsaved = self._settled = False

    def execute(self) -> None:
        """Run the job as far as it goes. After a StoreError the job is as if this process had died."""
        try:
            seams.install()
            from crewledger.flows.action_flow import ActionFlow

            owners = self.jobs.database.owners
            self._owner = owners.take()
            self.owner = self._owner.token
            # The user's code runs in this context, so that it sees nothing of the Flow around it.
            self._context = contextvars.copy_context()
            released = False
            try:
                contextvars.Context().run(lambda: ActionFlow(self).kickoff())
                # An owner that the job still names must end, and not be used again.
                released = not self.claimed or (self._settled and not self._run.job.owner)
                if self.claimed and not self._settled:
                    # A job that was rejected while it was held may be gone already.
                    with suppress(UnknownId):
                        self._hand_over()
            finally:
                self.control.stop(TAKEN)
                if released:
                    owners.give_back(self._owner)
                else:
                    self._owner.end()
        finally:
            self.control.end()

    def claim(self) -> JobState:
        job = self.jobs.claim(self.action_id, self._owner.token)
        self.claimed = job is not None
        if job:
            self._run = self._open_run(job)
        return job or self.jobs.states.get(self.action_id)

    def perform(self, operation: Operation) -> None:
        self._context.run(self._trace, operation)

    def settle(self) -> None:
        run, halt = self._run, self.control.halt
        # Threads that outlive the job may begin nothing more.
        self.control.stop(TAKEN)
        self.waiter.close()
        if halt is TAKEN:
            return
        receipts = uncertainty.uncertain(self.jobs.ledger.of_job(run.job.id)) if run.journal.holds_effects else []
        if not halt and not isinstance(self._outcome, BaseException):
            receipts = [receipt for receipt in receipts if not uncertainty.stayed_in_process(receipt, run.journal)]
        with run.lock:
            run.job.uncertain_effects = uncertainty.listed([*receipts, *(halt.receipts if halt else ())])
            if event := self._stopped(halt) if halt else self._ended(receipts):
                run.recorder.emit(event.name, event.data)
        if not halt:
            self._cool_off_if_failing()
        self._unsaved = True

    def save(self, step: str) -> None:
        """Only settling leaves the state ahead of the store: the claim and the calls have synced their own changes."""
        if self._unsaved:
            self._run.boundary("before-settle")
            try:
                self._run.recorder.save(step)
                self._settled = True
                job = self._run.job
                facts = job.model_dump(include={"action_id", "crew_id", "attempt", "status", "phase"})
                log.info("job %r is %s (%s)", job.action_id, job.status, job.phase, extra=facts)
            except (Fenced, StoreError):
                return

    def _open_run(self, job: JobState) -> Run:
        fresh = job.attempt == 1 and not job.forked_from
        records = [] if fresh else self.jobs.records(job)
        recorder = Recorder(self.jobs.states, job, self._on_events, lambda: self.control.stop(TAKEN))
        journal = Journal(records, [] if fresh else self.jobs.ledger.of_job(job.id))
        if job.attempt > 1:
            cut_short = [r.ref for r in records if r.kind == "model" and r.status == "started" and r.attempt]
            recorder.emit("resumed", {"status": job.status, "attempt": job.attempt, "discard": cut_short})
        self._input = self.jobs.states.input(job)
        return Run(recorder, journal, self.jobs.ledger, self.control, self._observer)

    def _trace(self, operation: Operation) -> None:
        with spans.traced(self._run) as span:
            self._perform(operation)
            if isinstance(self._outcome, BaseException) and not self.control.halt:
                spans.mark_failed(span, type(self._outcome).__name__)

    def _perform(self, operation: Operation) -> None:
        run, job, pid = self._run, self._run.job, os.getpid()
        try:
            with run.root() as scope:
                scope.check()
                run.read_only_tools = frozenset(self.registry.entry(job.crew_id).read_only)
                run.limits.policy = self.registry.entry(job.crew_id).policy
                run.memory.serve(self.registry.entry(job.crew_id).target)
                target = self.registry.build(job.crew_id)
                scope.check()
                if job.started_at is None:
                    with run.lock:
                        job.started_at = time.time()
                        run.recorder.emit("started", {"status": job.status, "operation": job.operation})
                work = Work(scope, target, self._input, self.jobs, self.registry, self.slots)
                self._outcome = output.checked(work.perform(operation))
                if job.overdue():
                    self.control.stop(TAKEN)
        except BaseException as error:
            self._outcome = error
        if os.getpid() != pid:
            _exit_child(self._outcome)
        self.control.wait_for_calls()
        run.recorder.close()

    def _stopped(self, halt: Halt) -> Event | None:
        job = self._run.job
        if halt.error:
            job.stopped_by, job.under_review = [receipt.receipt_id for receipt in halt.receipts], halt.waiver
            self._log.warning("job %r stopped: %s", self.action_id, halt.error.message)
            return job.fail(halt.error, halt.phase)
        job.set_aside(halt.phase)
        job.waiting_for, job.barren_attempts = halt.waiting_for, 0
        own = (record for record in self._run.journal.records.values() if record.attempt == job.attempt)
        if halt.waiting_for and any(not record.finished and not record.repeatable for record in own):
            # With a dead owner, the job is judged as after a crash once it has its answer.
            job.owner = self.owner
        return waits.announcement(job)

    def _ended(self, uncertain: list[Receipt]) -> Event:
        run, outcome = self._run, self._outcome
        if not isinstance(outcome, BaseException):
            return run.job.complete(outcome)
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
            return run.job.fail(uncertainty.unresolved(blocking).model_copy(update={"type": name}), "needs_review")
        message = (
            str(outcome) if isinstance(outcome, Refusal) else f"the job raised {name}; its timeline has the details"
        )
        return run.job.fail(JobError(type=name, message=message, failure_class=classify(outcome)))

    def _cool_off_if_failing(self) -> None:
        """Before the ending is saved, so that the pause is in force when the next job is claimed."""
        job, policy = self._run.job, self._run.limits.policy
        if policy.pause_after is None:
            return
        # The job's own ending matters more, and its write will meet the same trouble.
        with suppress(StoreError):
            if job.error is None:
                self.jobs.pauses.count_success(job.crew_id)
            elif job.error.failure_class == "transient":
                self.jobs.pauses.count_failure(job.crew_id, limit=policy.pause_after, seconds=policy.pause_seconds)

    def _hand_over(self) -> None:
        """The job was taken from this attempt. If that was a cancel or a timeout, say that the work has stopped."""
        if isinstance(lost := self._run.recorder.lost, StoreError):
            raise lost
        job = self.jobs.states.get(self.action_id)
        if job.owner == self.owner and self.jobs.request_stop(self.action_id, "timeout").phase == "cancelling":
            self.jobs.finish_stop(self.action_id, cut_off=False, owner=self.owner)
            self._on_events()


def _exit_child(outcome: object) -> NoReturn:
    """End a process that the job forked and that has left the user's code. What follows is the parent's to do."""
    code = outcome.code if isinstance(outcome, SystemExit) else isinstance(outcome, BaseException)
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(int(code or 0) if isinstance(code, int | None) else 1)
