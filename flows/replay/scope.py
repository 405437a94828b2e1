"""Where in a run a call is made, and which record of an earlier attempt it is."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import groupby, pairwise
from math import inf
from typing import TYPE_CHECKING, Any, NoReturn

from crewledger.flows.replay.control import TAKEN, Halt, review
from crewledger.flows.replay.journal import Weight
from crewledger.flows.store.records import SKIPPED, Kind, Record
from crewledger.receipts.procedure import Procedure

if TYPE_CHECKING:
    from crewledger.flows.replay.conduct import Conduct
    from crewledger.flows.replay.rounds import Round
    from crewledger.flows.replay.run import Run
    from crewledger.flows.replay.steps import Steps
    from crewledger.flows.replay.writes import Holder

#: How long a call waits for calls that ran beside it to be replayed, once nothing else is moving.
PATIENCE = 3.0
POLL = 0.005
#: How long the calls that match a record exactly have to claim it, before one that is only like it may.
HEAD_START = 0.5

current_scope: ContextVar[Scope | None] = ContextVar("crewledger_scope", default=None)


class Scope:
    def __init__(self, run: Run, parent: Scope | None = None, record: Record | None = None) -> None:
        self.run = run
        self.parent = parent
        self.record = record
        self.key = record.key if record else ""
        self.kind = record.kind if record else None
        #: Whether a stop was raised inside this call, so that what it returns is not its true result.
        self.aborted = False
        #: Whether this container raised in an earlier try, and later work was built on that.
        self.fails_again = False
        #: Whether the caller has stopped waiting for this, as for an agent past its time. It may begin no new call.
        self.expired = False
        #: The error with which an MCP server or a remote agent last answered this effect.
        self.remote_error: str | None = None
        #: The names of CrewAI hooks that code in this call has registered, which skipping it would leave out.
        self.hooks: list[str] = []
        #: The declaration that this call was opened for, and whether its function has been entered.
        self.conduct: Conduct | None = None
        self.entered = False
        #: The tool, Flow or task that this is a call of.
        self.subject: Any = None
        #: This try at an answer, or the latest try among this scope's own.
        self.round: Round | None = None
        self.last_round: Round | None = None
        #: Set on the scope of a Flow.
        self.steps: Steps | None = None

        #: Inside memory and `reconcile`, calls are made afresh and have no records.
        self.unrecorded: bool = parent.unrecorded if parent else False
        self.operation_id: str | None = parent.operation_id if parent else None
        self.holders: tuple[Holder, ...] = parent.holders if parent else ()
        #: What events say about the task in progress.
        self.task: dict[str, Any] = parent.task if parent else {}
        self.rewind()

    def rewind(self) -> None:
        """Make every record in this scope one that replay has yet to reach."""
        self._unreached: defaultdict[str, dict[str, Record]] = defaultdict(dict)
        self._exactly: defaultdict[tuple[str, str | None], dict[str, Record]] = defaultdict(dict)
        self._look_alikes: list[object] = []
        self._head_start_ends: float | None = None
        self._weighty: dict[str, Weight] = {}
        self._next_ordinal: Counter[str] = Counter()
        self._last_progress = time.monotonic()
        journal = self.run.journal
        with self.run.lock:
            children = [] if self.unrecorded else list(journal.children.get(self.key, {}).values())
            #: How much later than the others a call may come, as user code takes its own time again on replay.
            self._stagger = _span_if_parallel(children) if self.kind in SKIPPED else 0.0
            for record in sorted(children, key=lambda record: int(record.key.rpartition("#")[2])):
                stem = record.key.rpartition("#")[0]
                self._unreached[stem][record.key] = self._exactly[stem, record.body.get("exact")][record.key] = record
                if weight := journal.weights.get(record.key):
                    self._weighty[record.key] = weight

    def lineage(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def place(self) -> str:
        """Where this is, in words that hold nothing of a prompt."""
        names = [
            f"{scope.kind} {scope.record.name!r}"
            for scope in self.lineage()
            if scope.record and scope.kind in ("task", "step", "callback", "effect", "agent")
        ]
        return " of ".join(names[:3]) or "the job"

    @contextmanager
    def current(self) -> Iterator[None]:
        token = current_scope.set(self)
        try:
            yield
        finally:
            current_scope.reset(token)

    def off_the_record(self) -> Scope:
        scope = Scope(self.run, self)
        scope.unrecorded = True
        return scope

    def check(self) -> None:
        """Raise if the run has been stopped, or should stop here."""
        control = self.run.control
        if control.halt is None and self.run.job.overdue():
            control.stop(TAKEN)
        if control.halt is None and control.draining and not control.exposed:
            control.stop(Halt("parked", "queued"))
        if control.halt is not None:
            self.abort(control.halt)

    def abort(self, halt: Halt) -> NoReturn:
        # The one exception that CrewAI does not answer with a retry of the task.
        from crewai.hooks.dispatch import HookAborted

        self.run.control.stop(halt)
        for scope in self.lineage():
            scope.aborted = True
        raise HookAborted("crewledger has stopped this job")

    def locate(
        self, kind: Kind, stem: str, name: str, *, guard: Weight = Weight.NONE, exact: str | None = None
    ) -> Procedure[tuple[str, Record | None]]:
        """Find a call's key, and its record if it has one: the first unreached among those with its stem.

        A call without a record is new work. That is drift while the scope has unreached records as weighty as
        `guard`, unless those belong to calls that run beside it and are about to arrive.
        """
        stem = f"{self.key}/{kind}:{stem}".removeprefix("/")
        # A job that is stopping to wait for one answer may as well list the other questions that it has.
        if not (kind in ("review", "feedback") and (halt := self.run.control.halt) and halt.waiting_for):
            self.check()
        if exact and (self.kind in SKIPPED or kind == "delegation"):
            yield from self._let_exact_matches_go_first(stem, exact)
        record = self._reach(stem, exact)
        if not record and any(scope.expired for scope in self.lineage()):
            from crewai.hooks.dispatch import HookAborted

            raise HookAborted("the agent has run out of time")
        began = time.monotonic()
        while not record and (missed := self._missed(guard) or self._missed_around(guard)):
            if self.is_still(began + self._stagger):
                self.abort(review("ReplayDrift", _drift(kind, name, missed, self.place())))
            yield from self._pause()
        while self.run.write_order.holds_back(kind, record, PATIENCE):
            yield from self._pause()
        if record:
            return record.key, record
        self.run.limits.admit(self, kind, name)
        with self.run.lock:
            while True:
                key = f"{stem}#{self._next_ordinal[stem]}"
                self._next_ordinal[stem] += 1
                if key not in self.run.journal.records:
                    return key, None

    def is_still(self, since: float) -> bool:
        """Whether nothing in this scope has moved for so long that a missing call is not going to come."""
        now = time.monotonic()
        with self.run.control.changed:
            if any(scope is not self and self in scope.lineage() for scope in self.run.control.in_flight):
                self._last_progress = now
        return now - max(since, self._last_progress) > PATIENCE

    def close(self) -> None:
        """Code that ends without asking for an effect that has happened would report a world that is not so."""
        if (missed := self._missed(Weight.EFFECT)) and self.key not in self.run.job.waived:
            message = (
                f"{self.place()} ended without reaching {missed.kind} {missed.name!r}, which an earlier attempt "
                "performed; resume the job to accept that"
            )
            self.abort(review("ReplayDrift", message, waiver=self.key))

    def _pause(self) -> Procedure[None]:
        yield POLL
        self.check()

    def _let_exact_matches_go_first(self, stem: str, exact: str) -> Procedure[None]:
        """Among parallel calls that differ only in an id, one that had not begun must not take another's record."""
        if not self._unreached.get(stem) or self._exactly.get((stem, exact)):
            return
        ends = self._head_start_ends = self._head_start_ends or time.monotonic() + HEAD_START
        queue, ticket = self._look_alikes, object()
        queue.append(ticket)
        try:
            while self._unreached.get(stem) and (queue[0] is not ticket or time.monotonic() < ends):
                yield from self._pause()
        finally:
            queue.remove(ticket)

    def _reach(self, stem: str, exact: str | None) -> Record | None:
        with self.run.lock:
            if not (candidates := self._unreached.get(stem)):
                return None
            # Calls that differ only in an id or a date may arrive in any order.
            record = next(iter((self._exactly.get((stem, exact)) or candidates).values()))
            del candidates[record.key], self._exactly[stem, record.body.get("exact")][record.key]
            self._weighty.pop(record.key, None)
            for scope in self.lineage():
                scope._last_progress = time.monotonic()
            return record

    def _missed(self, guard: Weight) -> Record | None:
        with self.run.lock:
            missed = (self.run.journal.records[key] for key, weight in self._weighty.items() if weight & guard)
            return min(missed, key=lambda record: record.began, default=None) if guard else None

    def _missed_around(self, guard: Weight) -> Record | None:
        """A read or a model call is let through unmatched, so an effect inside it answers to the scope around."""
        if self.kind not in ("read", "model") or not self.parent or self._unreached:
            return None
        guard &= Weight.EFFECT
        return self.parent._missed(guard) or self.parent._missed_around(guard)


def _span_if_parallel(records: list[Record]) -> float:
    """The seconds over which calls began, if some of them ran side by side."""
    ordered = sorted(records, key=lambda record: record.began)
    attempts = [list(group) for _, group in groupby(ordered, key=lambda record: record.attempt)]
    parallel = any(later.began < (earlier.ended or inf) for each in attempts for earlier, later in pairwise(each))
    return sum(max(0.0, each[-1].started_at - each[0].started_at) for each in attempts) if parallel else 0.0


def _drift(kind: Kind, name: str, missed: Record, place: str) -> str:
    if kind == missed.kind == "model":
        difference = f"the prompt of a model call in {place} is not the recorded one"
    elif (kind, name) == (missed.kind, missed.name):
        difference = f"{kind} {name!r} in {place} was called with other arguments than the recorded ones"
    else:
        difference = f"{place} reached {kind} {name!r} where the journal has {missed.kind} {missed.name!r}"
    return f"{difference}; undo the change that causes this and resume, or fork from before it"
