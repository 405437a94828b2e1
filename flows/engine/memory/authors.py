"""Whose change it is, when other code ran at the same time. Each side's source says whether it could have made it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from crewledger.flows.engine.memory.edits import ABSENT, Edit
from crewledger.flows.engine.memory.heap import Node, clock
from crewledger.flows.engine.memory.usage import Usage
from crewledger.flows.engine.memory.watch import Watch


class Contested(Exception):
    """The change may be this work's, or that of code which replay will not skip along with it."""


class Authors:
    """For a piece of work that has just ended."""

    def __init__(self, watch: Watch) -> None:
        self._watch, self._memory = watch, watch.memory
        others = [other for other in watch.memory.watches if other is not watch and not watch.encloses(other.scope)]
        self._beside = [other for other in others if not other.encloses(watch.scope)]
        self._other_jobs = watch.memory.others()
        self._usages: dict[Watch, Usage] = {}

    @cached_property
    def usage(self) -> Usage:
        return self._watch.usage()

    def is_own(self, node: Node, edit: Edit) -> bool:
        """Raises Contested."""
        watch, key = self._watch, edit.key
        beside = [other for other in self._beside if other.reaches(node)]
        around = [other for other in watch.concurrent if other.reaches(node)]
        shared = self._is_shared(node)
        if not (beside or around or shared):
            return True
        if node.shape.idempotent:
            return node in self.with_calls.nodes and not self.with_calls.mentioned.isdisjoint(("set", "clear"))
        own = (node, key) in watch.nested_edits or self.usage.could_write(node, key)
        rivals = [other for other in beside if self._could_write(other, node, key)]
        rerun = any(self._usage_of(other).could_write(node, key) for other in around)
        if not own and (rivals or rerun):
            return False
        # Where no statement fits, a library has made the change, for any code that can reach the object.
        by_library = not own and node in self.with_calls.nodes
        if shared or rerun or node in watch.tangled:
            if own or by_library:
                raise Contested("another job" if shared else "code that ran beside it")
            return False
        if not own:
            rivals = [other for other in beside if node in other.usage(with_calls=True, so_far=True).nodes]
            if rivals and not by_library:
                return False
        for rival in rivals:
            for one, other in ((watch, rival), (rival, watch)):
                for holder in (one, *(each for each in self._memory.watches if each.encloses(one.scope))):
                    if other.scope.record and not holder.encloses(other.scope):
                        holder.beside.add(other.scope.key)
        return True

    def announce(self, node: Node) -> None:
        """Tell the other jobs that can reach an object that this one has changed it."""
        for other in self._other_jobs:
            if node.identity in other.heap.nodes:
                other.changed_by_others[node.identity] = next(clock)

    @cached_property
    def with_calls(self) -> Usage:
        return self._watch.usage(with_calls=True)

    def _usage_of(self, other: Watch) -> Usage:
        if other not in self._usages:
            self._usages[other] = other.usage(so_far=True, since=self._watch.concurrent.get(other, 0))
        return self._usages[other]

    def _could_write(self, other: Watch, node: Node, key: Any) -> bool:
        return self._usage_of(other).could_write(node, key)

    def _is_shared(self, node: Node) -> bool:
        if self._memory.changed_by_others.get(node.identity, 0) > self._watch.began:
            return True
        for memory in self._other_jobs:
            if theirs := memory.heap.nodes.get(node.identity):
                # Their heap may be changing, and locking it from here could deadlock.
                try:
                    if any(self._may_be_writing(other, theirs) for other in memory.watches.copy()):
                        return True
                except RuntimeError:
                    return True
        return False

    def _may_be_writing(self, other: Watch, node: Node) -> bool:
        if not other.reaches(node):
            return False
        usage = self._usage_of(other)
        key = node.value.name if node.shape.kind == "variable" else ABSENT
        return usage.could_write(node, key)
