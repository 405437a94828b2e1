"""Crash points: how a boundary is named for people, and known again in another run."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from crewledger.flows.engine.scopes.boundary import Boundary
from crewledger.flows.store.records import Record
from crewledger.receipts import codec

KINDS = (
    *("before-step", "after-step", "before-model", "after-model"),
    *("before-intent", "after-intent", "after-effect", "after-receipt"),
    *("before-read", "after-read", "before-callback", "after-callback"),
    *("before-wait", "after-wait"),
    *("before-save", "after-save", "before-settle"),
)
_SAME_AS = {"before-effect": "after-intent", "before-receipt": "after-effect"}
_UNNAMED = ("flow", "crew", "answer", "memo")
_LONGEST_ARGUMENTS = 60


@dataclass(frozen=True)
class Point:
    kind: str
    #: The steps and tasks around the call, then the call.
    place: str
    arguments: str
    #: The call's journal key, which tells parallel calls apart. None if it differs from run to run.
    key: str | None
    #: Which pass of this kind of boundary it is: by this key, and at this place.
    pass_by_key: int
    pass_by_place: int
    name: str = ""
    #: Whether the job is to wait here, and not to be killed.
    waits: bool = False

    def is_at(self, other: Point) -> bool:
        if self.key is None:
            return (self.kind, self.place, self.pass_by_place) == (other.kind, other.place, other.pass_by_place)
        return self.identity == other.identity

    @property
    def identity(self) -> tuple[str, str | None, int]:
        return self.kind, self.key, self.pass_by_key

    def matches(self, pattern: str) -> bool:
        """By its kind, its name, or its kind and the name of a call in its place; `*` stands for any text."""
        spellings = [self.name, self.kind, f"{self.kind}:{self.place}"]
        spellings += [f"{self.kind}:{part}" for part in self.place.split("/")]
        return any(spelling == pattern or fnmatchcase(spelling, pattern) for spelling in spellings)


class Passes:
    """Counts the boundaries of one run."""

    def __init__(self) -> None:
        self._count: Counter[tuple[str, ...]] = Counter()

    def point(self, boundary: Boundary) -> Point:
        kind, record, where = boundary.point, boundary.record, place(boundary.calls)
        key = record.key if record else ""
        self._count.update([("key", kind, key), ("place", kind, where)])
        by_key, by_place = self._count["key", kind, key], self._count["place", kind, where]
        return Point(kind, where, arguments(record) if record else "", key, by_key, by_place)


class Aim:
    """Finds a point by the name that a sweep gave it, or by a pattern, with no clean run to go by."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._passes = Passes()
        self._seen: Counter[str] = Counter()
        self._lock = threading.Lock()

    def hit(self, boundary: Boundary) -> str | None:
        with self._lock:
            point = self._passes.point(boundary)
            name = _next_name(point, self._seen)
        spellings = (name, f"{point.kind}:{point.place}#{point.pass_by_place}")
        return name if any(replace(point, name=each).matches(self._pattern) for each in spellings) else None


def respelled(pattern: str) -> str:
    """The pattern with its kind as `KINDS` has it."""
    kind, colon, rest = pattern.strip().partition(":")
    # What follows a `*` may be the name of a step.
    kind = kind if "*" in kind else kind.replace("_", "-")
    return _SAME_AS.get(kind, kind) + colon + rest


def place(calls: Sequence[Record]) -> str:
    return "/".join(call.name for call in calls if call.kind not in _UNNAMED) or "job"


def arguments(record: Record) -> str:
    if not isinstance(named := codec.plain(record.body.get("arguments")), dict):
        return ""
    text = ", ".join(f"{name}={value!r}" for name, value in named.items())
    return f"({text})" if len(text) <= _LONGEST_ARGUMENTS else f"({text[:_LONGEST_ARGUMENTS]}...)"


def named(first: Sequence[Point], second: Sequence[Point]) -> list[Point]:
    """The points of a run, given a second run that shows which keys hold something random."""
    steady = {point.identity for point in second}
    seen: Counter[str] = Counter()
    points = []
    for point in first:
        if point.identity not in steady:
            point = replace(point, key=None, arguments="")
        points.append(replace(point, name=_next_name(point, seen)))
    return points


def _next_name(point: Point, seen: Counter[str]) -> str:
    name = f"{point.kind}:{point.place}{point.arguments}"
    seen[name] += 1
    return name if seen[name] == 1 else f"{name}#{seen[name]}"
