"""Stopping a run. CrewAI swallows and retries exceptions, so a stop is a flag that every call looks at."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, Protocol

from crewledger.flows.engine.scopes.frame import Frame
from crewledger.flows.engine.scopes.throttle import Throttle
from crewledger.flows.model.phases import Phase
from crewledger.flows.model.views import JobError
from crewledger.flows.model.waits import Wait, distinct, phase_of
from crewledger.receipts import Receipt
from crewledger.receipts.support.procedure import Procedure


@dataclass(frozen=True)
class Halt:
    """Why a run ends early.

    "taken": the job is no longer this attempt's to write, and whoever took it settles it.
    "parked": the job goes back to the queue, or waits for a person.
    "failed": the job fails with `error`.
    """

    kind: Literal["taken", "parked", "failed"]
    phase: Phase = "done"
    error: JobError | None = None
    #: Receipts that must be resolved before a resume.
    receipts: tuple[Receipt, ...] = ()
    #: The call that an explicit resume lets through.
    waiver: str | None = None
    waiting_for: list[Wait] = field(default_factory=list)


TAKEN = Halt("taken")
#: A dry run has come to work that it must not do.
END_OF_JOURNAL = Halt("parked", "queued")
#: The type of the error with which a dry run ends if it cannot get that far.
UNCHECKED = "Unchecked"
#: How long a tool in flight has, after a cancel or a timeout, to finish and get its receipt.
GRACE_SECONDS = 5.0


def needs_review(
    error_type: str, message: str, *, waiver: str | None = None, receipts: tuple[Receipt, ...] = ()
) -> Halt:
    return Halt("failed", "needs_review", JobError(type=error_type, message=message), receipts, waiver)


class Waiting(Protocol):
    """What calls need of the attempt's `Waiter`, where each method is explained."""

    throttle: Throttle

    def wait(self, scope: Any, entry: Wait, decided: Callable[[], bool] | None = None, /) -> Procedure[None]: ...
    def take_ready(self, job: Any, entry: Wait, /) -> Any: ...
    def result_of(self, job_id: str, key: str, /) -> Any: ...
    def lose_step(self, scope: Frame, /) -> None: ...


class Control:
    def __init__(self, *, disposable: bool = False) -> None:
        #: Whether the process will be killed once a job in it has been abandoned.
        self.disposable = disposable
        self.halt: Halt | None = None
        #: Set to park the job at its next safe point.
        self.draining = False
        self.abandoned = False
        self.ended = False
        self.changed = threading.Condition()
        self.in_flight: set[Frame] = set()
        #: Work that has begun, is not yet recorded as finished, and could not simply be run again.
        self.exposed: set[Frame] = set()
        #: Where calls wait for a person. The attempt sets it.
        self.waiter: Waiting
        self.on_stop: Callable[[], None] = lambda: None

    def stop(self, halt: Halt) -> None:
        """Stop the run. The first halt is kept, except that `TAKEN` replaces it and that waits are merged."""
        with self.changed:
            if self.halt is None or halt is TAKEN:
                self.halt = halt
            elif self.halt.waiting_for and halt.waiting_for:
                both = distinct(self.halt.waiting_for + halt.waiting_for)
                self.halt = Halt("parked", phase_of(both), waiting_for=both)
            self.changed.notify_all()
        self.on_stop()

    def abort(self, scope: Frame, halt: Halt) -> NoReturn:
        """Stop the run, and unwind the call in `scope`."""
        # The one exception that CrewAI does not answer with a retry of the task.
        from crewai.hooks.dispatch import HookAborted

        self.stop(halt)
        for outer in scope.lineage():
            outer.aborted = True
        raise HookAborted("crewledger has stopped this job")

    def enter(self, scope: Frame) -> None:
        with self.changed:
            self.in_flight.add(scope)

    def leave(self, scope: Frame) -> None:
        with self.changed:
            self.in_flight.discard(scope)
            self.changed.notify_all()

    def end(self) -> None:
        with self.changed:
            self.ended = True
            self.changed.notify_all()

    def wait_for_calls(self) -> None:
        """Let calls on other threads get their records. A model call is waited for only if the job will go on."""
        with self.changed:
            going_on = self.halt is not None and self.halt.kind == "parked"
            self.changed.wait_for(lambda: not self.in_flight or (not going_on and self._only_models()))

    def wait_until_stopped(self, grace: float) -> Literal["ended", "abandoned", "stuck"]:
        """After a stop: has the attempt ended, is it only waiting for models, or is user code still at work?"""
        with self.changed:
            if not self.changed.wait_for(lambda: self.ended or self._only_models(), grace):
                return "stuck"
            self.abandoned = bool(self.in_flight)
            return "abandoned" if self.abandoned else "ended"

    def abandon_model_calls(self) -> bool:
        """While draining: stop the run if killing it now would lose model calls and nothing else."""
        with self.changed:
            if self._only_models() and not self.exposed:
                self.abandoned = True
                self.stop(Halt("parked", "queued"))
            return self.abandoned

    def _only_models(self) -> bool:
        models = {scope for scope in self.in_flight if scope.kind == "model"}
        waiting = {outer for model in models for outer in model.lineage() if outer.kind != "effect"}
        return bool(models) and self.in_flight <= waiting
