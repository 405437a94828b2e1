"""Telling in a few calls of C that none of many objects has changed, which is nearly always so."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, filterfalse
from operator import attrgetter, is_
from typing import Any, Generic, Protocol, TypeVar

from crewledger.flows.engine.memory.shapes import Shape

#: A snapshot pays only for objects that are looked at often and seldom change.
_LOOKS_BEFORE_GROUPING, _MOST_CHANGES = 4, 2
_SMALLEST_GROUP, _LARGEST_GROUP = 4, 128


class Watched(Protocol):
    value: Any
    shape: Shape
    #: How many times it has been found changed.
    changes: int


T = TypeVar("T", bound=Watched)
_changes = attrgetter("changes")


class Snapshots(Generic[T]):
    """Sorts objects into groups, each with a snapshot, and those that must be compared one by one."""

    def __init__(self) -> None:
        self._groups: list[_Group[T]] = []
        self._single: list[T] = []
        self._unsorted: list[T] = []
        self.add = self._unsorted.append
        self._looks = 0

    def drop(self, nodes: set[T]) -> None:
        self._dissolve([group for group in self._groups if not nodes.isdisjoint(group.nodes)])
        for listed in (self._single, self._unsorted):
            listed[:] = filterfalse(nodes.__contains__, listed)

    def look(self, compare: Callable[[list[T]], None]) -> None:
        """`compare` gets the objects that may have changed, and must bring the copies of those that have up to date."""
        self._looks += 1
        self._dissolve([group for group in self._groups if not group.is_unchanged()])
        if self._looks <= _LOOKS_BEFORE_GROUPING or len(self._unsorted) < _SMALLEST_GROUP:
            compare(self._single + self._unsorted)
            return
        self._dissolve([group for group in self._groups if len(group.nodes) < _LARGEST_GROUP // 4])
        suspects, new = self._single + self._unsorted, self._group()
        compare(suspects)
        # Taken before the comparison and still true after it, a snapshot has what the comparison found.
        for group in new:
            group.confirm()

    def _dissolve(self, groups: list[_Group[T]]) -> None:
        for group in groups:
            self._groups.remove(group)
            self._unsorted += group.nodes

    def _group(self) -> list[_Group[T]]:
        calm: list[tuple[T, list[Any]]] = []
        for node in self._unsorted:
            if node.changes <= _MOST_CHANGES and (containers := _containers(node)):
                calm.append((node, containers))
            else:
                self._single.append(node)
        self._unsorted.clear()
        self._groups += (new := [_Group(calm[at : at + _LARGEST_GROUP]) for at in range(0, len(calm), _LARGEST_GROUP)])
        return new


class _Group(Generic[T]):
    """All that some objects hold, as one flat list. If that is the same later, so are the members of each."""

    def __init__(self, nodes: list[tuple[T, list[Any]]]) -> None:
        self.nodes = [node for node, _ in nodes]
        self._containers = [each for _, containers in nodes for each in containers]
        self._dicts = [each for each in self._containers if type(each) is dict]
        # An object may be given another `__dict__`, so what it refers to counts too.
        self._holders = self._containers + [node.value for node, containers in nodes if containers[0] is not node.value]
        self._snapshot = self._read()
        self._changes: int | None = None

    def confirm(self) -> None:
        self._changes = sum(map(_changes, self.nodes)) if self._holds() else None

    def is_unchanged(self) -> bool:
        # Other work may have seen a change that has been undone since.
        return self._changes == sum(map(_changes, self.nodes)) and self._holds()

    def _holds(self) -> bool:
        (sizes, contents), (old_sizes, old) = self._read(), self._snapshot
        return bool(sizes) and sizes == old_sizes and len(contents) == len(old) and all(map(is_, contents, old))

    def _read(self) -> tuple[list[int], list[Any]]:
        # The collector leaves out the keys of a dict if they are all text.
        contents = gc.get_referents(*self._holders)
        try:
            contents += chain.from_iterable(self._dicts)
        except RuntimeError:
            # Another thread has changed one of them.
            return [], []
        return list(map(len, self._containers)), contents


def _containers(node: Watched) -> list[Any]:
    with suppress(Exception):
        containers = node.shape.containers(node.value)
        if {dict, list, set}.issuperset(map(type, containers)):
            return containers
    return []
