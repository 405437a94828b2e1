"""Where in a run a call is made, and which record of an earlier attempt it is."""

from __future__ import annotations

import asyncio
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

from crewledger.flows.engine.call_policy import CallPolicy
from crewledger.flows.engine.journal.index import Match
from crewledger.flows.engine.scopes import drift
from crewledger.flows.engine.scopes.control import END_OF_JOURNAL, Halt, needs_review
from crewledger.flows.engine.scopes.frame import Frame
from crewledger.flows.engine.scopes.guardrail_retries import Round
from crewledger.flows.engine.scopes.order.pauses import Ending, Reason
from crewledger.flows.engine.scopes.order.turns import Turns
from crewledger.flows.engine.scopes.run import Run, live_runs
from crewledger.flows.store.records import SKIPPED, Kind, Record
from crewledger.receipts.support.procedure import Procedure

POLL = 0.005
_AGENTS_OWN = ("answer", "delegation", "review")

current_scope: ContextVar[Scope | None] = ContextVar("crewledger_scope", default=None)


class Scope(Frame):
    def __init__(self, run: Run, parent: Scope | None = None, record: Record | None = None) -> None:
        super().__init__(parent, record)
        self.run = run
        #: Whether this container raised in an earlier try, and later work was built on that.
        self.fails_again = False
        #: Whether the caller has stopped waiting for this, as for an agent past its time. It may begin no new call.
        self.expired = False
        #: The error with which an MCP server or a remote agent last answered this effect.
        self.remote_error: str | None = None
        #: The names of CrewAI hooks that code in this call has registered, which skipping it would leave out.
        self.hooks: list[str] = []
        #: The declaration that this call was opened for, and whether its function has been entered.
        self.call_policy: CallPolicy | None = None
        self.entered = False
        #: The tool, Flow or task that this is a call of.
        self.subject: Any = None
        #: On a task or an agent: the answer that it is working on for its guardrail, and the latest one that it began.
        self.round: Round | None = None
        self.last_round: Round | None = None
        #: On the scope of a Flow, its `Steps`.
        self.steps: object = None

        #: Inside memory and `reconcile`, calls are made afresh and have no records.
        self.unrecorded: bool = parent.unrecorded if parent else False
        self.operation_id: str | None = parent.operation_id if parent else None
        #: Inside finished work that is run again to make a value that was lost. It may do nothing new.
        self.is_rerun: bool = parent.is_rerun if parent else False
        #: What events say about the task in progress.
        self.task: dict[str, Any] = parent.task if parent else {}
        #: Inside a task, outside the user's code: how the task differs from its record.
        self.change: drift.Change | None = parent.change if parent and self.kind in _AGENTS_OWN else None
        self.turns: Turns = parent.turns if parent and self.kind != "item" else Turns(run, self.item)
        if (record or not parent) and run.journal.children.get(self.key):
            with run.lock:
                self.turns.expect_inside(self.key)
        if not parent:
            self.turns.pauses.activity.adopt(threading.current_thread())
            run.journal.generated.add(run.job.id)
        self.rewind()

    def rewind(self) -> None:
        """Make every record in this scope one that replay has yet to reach."""
        self._unreached: defaultdict[str, dict[str, Record]] = defaultdict(dict)
        #: The unreached records that are effects, or have one inside.
        self._unreached_effects: dict[str, Record] = {}
        self._next_ordinal: Counter[str] = Counter()
        journal = self.run.journal
        with self.run.lock:
            children = [] if self.unrecorded else list(journal.children.get(self.key, {}).values())
            for record in sorted(children, key=lambda record: int(record.key.rpartition("#")[2])):
                self._add_unreached(record)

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
        self.run.check(self)

    def check_expiry(self) -> None:
        if any(scope.expired for scope in self.lineage()):
            from crewai.hooks.dispatch import HookAborted

            raise HookAborted("the agent has run out of time")

    def abort(self, halt: Halt) -> NoReturn:
        self.run.control.abort(self, halt)

    def end_dry_run(self) -> None:
        """Call this before anything that a dry run must not do."""
        if self.run.is_dry:
            self.abort(END_OF_JOURNAL)

    def locate(
        self,
        kind: Kind,
        stem: str,
        name: str,
        *,
        match: Callable[[Record], Match] | None = None,
        stem_in_format_1: Callable[[], str] | None = None,
        compare: drift.Compare | None = None,
    ) -> Procedure[tuple[str, Record | None]]:
        """Find a call's key, and its record if it has one: the first unreached one with its stem that it matches.

        A call without a record is new work. Unless it only reads, it is drift if a recorded effect is unreached and no
        other thread or task can come to that. `compare` says what has changed. Returns when it is the call's turn.
        """
        prefix = f"{self.key}/{kind}:".removeprefix("/")
        stem = prefix + stem
        if (
            stem_in_format_1
            and self.run.journal.holds_format_1
            and self._unreached.get(old := prefix + stem_in_format_1())
        ):
            stem = old
        # A job that is stopping to wait for one answer may as well list the other questions that it has.
        if not (kind in ("review", "feedback", "wait") and (halt := self.run.control.halt) and halt.waiting_for):
            self.check()
        self.turns.pauses.activity.adopt(threading.current_thread())
        record = yield from self._reach(kind, stem, match or (lambda _: Match.SAME))
        if not record and compare and (kind == "task" or self.change):
            change = compare(self._unreached_records())
            record = self._remove(change.record) if change and change.record and change.is_edit else None
        if not record:
            self.check_expiry()
        if not record and kind not in ("read", "memo") and self._missed():
            record = yield from self._settle_drift(kind, name, stem, compare)
        if record:
            self.run.reached.add(record.key)
            yield from self._wait_for_turn(record)
            if kind in ("model", "read", "feedback", "wait", "memo") and not self.run.journal.replays(record):
                self.end_dry_run()
            return record.key, record
        yield from self.turns.wait(self, kind, stem, None)
        drift.refuse_repeat(self.run, self, kind, name, stem)
        self.run.limits.admit(self, kind, name)
        if kind != "effect":
            self.end_dry_run()
        with self.run.lock:
            while True:
                key = f"{stem}#{self._next_ordinal[stem]}"
                self._next_ordinal[stem] += 1
                if key not in self.run.journal.records:
                    self.run.reached.add(key)
                    return key, None

    def wait_until(self, condition: Callable[[], bool]) -> Procedure[bool]:
        """Wait for what other threads or tasks of the job are to do. False if none of them can do it any more."""
        if condition():
            return True
        ending = yield from self.turns.pauses.pause(condition, Reason.MISSING_CALL)
        self.check()
        if ending is Ending.GAVE_UP:
            message = f"{self.place()} has waited too long for work of an earlier attempt to be reached again"
            self.abort(needs_review("ReplayDrift", f"{message}; resume the job to try again, or fork from before it"))
        return ending is Ending.MET

    def close(self) -> None:
        """Stop the job if this code has ended without reaching an effect that an earlier attempt performed."""
        if (missed := self._first_unaccepted(self._missed_here())) and self.key not in self.run.job.waived:
            message = (
                f"{self.place()} ended without reaching {missed.kind} {missed.name!r}, which an earlier attempt "
                "performed; resume the job to accept that"
            )
            self.abort(needs_review("ReplayDrift", message, waiver=self.key))
        if self._unreached:
            with self.run.lock:
                self.turns.forget(self._unreached_records())

    def _reach(self, kind: Kind, stem: str, match: Callable[[Record], Match]) -> Procedure[Record | None]:
        if not self._unreached.get(stem):
            return None
        record, alike = self._take(stem, match, Match.SAME)
        if not alike:
            return record
        # Wait for a call that fits better. Only the user's code can make one concurrently.
        if (self.kind in SKIPPED or kind == "delegation") and not self.turns.pauses.gave_up:
            yield from self.turns.pauses.pause(
                lambda: self._unreached[stem].keys().isdisjoint(alike), Reason.BETTER_MATCH
            )
            self.check()
        return self._take(stem, match, Match.LIKE)[0]

    def _take(self, stem: str, match: Callable[[Record], Match], least: Match) -> tuple[Record | None, list[str]]:
        """The first record that fits well enough, or else the keys of those that fit less well."""
        alike = []
        with self.run.lock:
            for record in self._unreached[stem].values():
                if (fit := Match.SAME if record.body.get("accepted_as") == stem else match(record)) >= least:
                    return self._remove(record), []
                if fit:
                    alike.append(record.key)
        return None, alike

    def _add_unreached(self, record: Record) -> None:
        self._unreached[drift.stem_of(self.run, record)][record.key] = record
        if record.key in self.run.journal.consequential:
            self._unreached_effects[record.key] = record

    def _remove(self, record: Record) -> Record | None:
        """Take a record from the unreached ones. None if another thread has taken it first."""
        with self.run.lock:
            self._unreached_effects.pop(record.key, None)
            return self._unreached[drift.stem_of(self.run, record)].pop(record.key, None)

    def _unreached_records(self) -> list[Record]:
        with self.run.lock:
            return sorted((r for each in self._unreached.values() for r in each.values()), key=lambda r: r.began)

    def _wait_for_turn(self, record: Record) -> Procedure[None]:
        try:
            yield from self.turns.wait(self, record.kind, record.key, record)
        except asyncio.CancelledError:
            # The caller had this result in an earlier attempt, and goes on without it now.
            with self.run.lock:
                if not self.turns.was_too_late(record):
                    self._add_unreached(record)
                self.turns.forget([record])
            raise

    def _settle_drift(
        self, kind: Kind, name: str, stem: str, compare: drift.Compare | None
    ) -> Procedure[Record | None]:
        """Stop the job, unless other calls reach the missed effects or a person has accepted the change."""
        yield from self.turns.pauses.pause(lambda: not self._missed(), Reason.MISSING_CALL)
        self.check()
        if not (missed := self._missed()):
            return None
        unreached = self._unreached_records()
        change = compare(unreached) if compare else None
        if first := self._first_unaccepted(missed):
            first = next((record for record in unreached if record.kind == kind == "model"), first)
            self.abort(needs_review("ReplayDrift", drift.describe(kind, name, first, self.place(), change)))
        record = change.record if change and drift.may_pair(self.run, self, change, stem) else None
        if not (record and self._remove(record)):
            return None
        with self.run.lock:
            record.body["accepted_as"] = stem
            self.run.recorder.put(record)
        return record

    def _first_unaccepted(self, missed: list[Record]) -> Record | None:
        unaccepted = (record for record in missed if not drift.is_accepted(self.run, record))
        return min(unaccepted, key=lambda record: record.began, default=None)

    def _missed_here(self) -> list[Record]:
        with self.run.lock:
            return list(self._unreached_effects.values())

    def _missed(self) -> list[Record]:
        """The recorded effects that a new call here might repeat, or make wrong.

        Those of the enclosing scope count too if this one is a read that matched no record, or a container that had
        finished, since later work depended on its result.
        """
        if missed := self._missed_here():
            return missed
        unmatched = self.kind == "read" and not self._unreached
        finished = self.record and self.record.status == "returned" and self.record.key not in self.run.seen
        return self.parent._missed() if self.parent and (unmatched or finished) and self.kind != "item" else []


@contextmanager
def root_scope(run: Run) -> Iterator[Scope]:
    """The scope around all that the job's code does in this run."""
    scope = Scope(run)
    live_runs.add(run)
    try:
        with scope.current():
            yield scope
    finally:
        try:
            # Calls on other threads may yet make contact.
            run.control.wait_for_calls()
            run.ran_to_end = run.control.halt is None
        finally:
            live_runs.discard(run)
            run.memory.close()
