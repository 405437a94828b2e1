"""What really happened in a trial, written as it happens to a file that outlives a killed process.

It never asks the journal or the ledger, which are what is being tested.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from crewledger.flows.engine.contact.facts import Contact
from crewledger.flows.engine.contact.noting import note
from crewledger.flows.engine.scopes.boundary import Boundary
from crewledger.flows.engine.scopes.scope import current_scope
from crewledger.flows.testing.points import Point, arguments, place
from crewledger.receipts import NotApplied, codec


@dataclass(frozen=True)
class Fact:
    #: An effect's body was "entered", then "left" or "declined"; a model was "asked" and "answered".
    #: A step or callback "finished", and "rewrote" a file when it was run once more.
    what: Literal["entered", "left", "declined", "asked", "answered", "happened", "finished", "rewrote"]
    name: str
    place: str
    key: str = ""
    operation_id: str = ""
    #: Whether the effect's declaration says that it can be settled without a person.
    idempotent: bool = False
    reconciles: bool = False
    result: codec.Tree = None


class Tally:
    #: The tally of the trial that this process runs, if it runs one.
    current: Tally | None = None

    def __init__(self, path: Path) -> None:
        self._path = path

    def start(self) -> None:
        self._file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        Tally.current = self

    def add(self, entry: Fact | Point) -> None:
        os.write(self._file, pickle.dumps(entry).hex().encode() + b"\n")

    def note(self, boundary: Boundary) -> None:
        if not (record := boundary.record):
            return
        # A job and its children may have calls with the same key.
        where, key = place(boundary.calls), f"{boundary.state_id}/{record.key}"
        if boundary.point in ("after-intent", "after-effect"):
            name, outcome = record.name + arguments(record), boundary.outcome
            what: Any = "entered" if boundary.point == "after-intent" else "left"
            call_policy = boundary.call_policy
            # An undeclared tool that waits is left, and entered again when the wait is over.
            is_waiting = record.body.get("undeclared") and _is_leaving_memory(outcome)
            self.add(
                Fact(
                    "declined" if is_waiting or isinstance(outcome, NotApplied) else what,
                    name,
                    where,
                    key,
                    record.ref or "",
                    idempotent=bool(call_policy and call_policy.idempotent),
                    reconciles=bool(call_policy and call_policy.reconcile),
                    result=None if isinstance(outcome, BaseException) else codec.encode(outcome, stand_in=codec.opaque),
                )
            )
        elif boundary.point == "before-model":
            self.add(Fact("asked", record.name, where, key))
        elif boundary.point == "after-save" and record.kind == "model" and record.body.get("result"):
            self.add(Fact("answered", record.name, where, key))

    def facts(self) -> list[Fact]:
        return [entry for entry in self._entries() if isinstance(entry, Fact)]

    def points(self) -> list[Point]:
        return [entry for entry in self._entries() if isinstance(entry, Point)]

    def _entries(self) -> Iterator[object]:
        with suppress(FileNotFoundError):
            for line in self._path.read_text().splitlines():
                # A kill can cut another thread's entry short.
                with suppress(ValueError, EOFError, pickle.UnpicklingError):
                    yield pickle.loads(bytes.fromhex(line))


def _is_leaving_memory(outcome: object) -> bool:
    halt = scope.run.control.halt if (scope := current_scope.get()) else None
    return bool(halt and halt.waiting_for and type(outcome).__name__ in ("HookAborted", "Stopped"))


def happened(name: str) -> None:
    """Say, from a fake of the outside world, that something was done to it. In a job that is contact.

    A sweep fails if it happens more or less often after a crash than in a clean run.
    """
    if scope := current_scope.get():
        note(Contact("request", str(name)), scope, declared=scope.kind == "delegation")
    count(name)


def count(name: str) -> None:
    if Tally.current:
        scope = current_scope.get()
        calls = [outer.record for outer in scope.lineage() if outer.record][::-1] if scope else []
        code = [call for call in calls if call.kind in ("step", "callback", "effect", "read")]
        where = f"{code[-1].kind} {code[-1].name!r}" if code else place(calls)
        Tally.current.add(Fact("happened", str(name), where))
