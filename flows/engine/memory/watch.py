"""Watching all that a step, a callback or a call can reach, from when it begins until it ends."""

from __future__ import annotations

import asyncio
import sys
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from types import CodeType, MethodType
from typing import Any, NamedTuple
from weakref import WeakSet

from crewledger.flows.engine.memory import edits, kinds
from crewledger.flows.engine.memory.edits import Edit
from crewledger.flows.engine.memory.heap import Heap, Node, Reach, Shot, clock
from crewledger.flows.engine.memory.usage import RUNS_BESIDE_ITSELF, Usage
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.engine.users_code import add_project, code_of

_REACHES_KEPT = 32
_memories: WeakSet[Memory] = WeakSet()
_memories_lock = threading.Lock()


@dataclass(frozen=True)
class Code:
    """The user's code for one piece of work, and what it is given."""

    function: Any
    #: What serves many calls, by the name that paths know it by: "flow", "tool", "self" or "function".
    roots: dict[str, Any]
    arguments: dict[Any, Any] = field(default_factory=dict)

    def values_in(self, scope: Scope, reach: Reach) -> dict[str, Any]:
        """All that paths can start from."""
        arguments = {f"argument {name}": value for name, value in self.arguments.items()}
        flow = next((outer.subject for outer in scope.lineage() if outer.kind == "flow"), None)
        return {"flow": flow} | self.roots | arguments | {"function": self.function} | reach.per_thread()


class Gap(NamedTuple):
    """A place where replay could not leave what skipped work left."""

    node: Node
    key: Any
    #: Code that uses none of these names cannot come upon it.
    names: list[str]
    stop: Callable[[], None]
    #: Whether the place holds a value that stops the job by itself when it is used.
    guarded: bool = False


class Memory:
    """What one attempt knows of its job's objects."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.heap = Heap(self._note_change)
        self.watches: list[Watch] = []
        #: The code of the functions that have records of their own.
        self.bodies: set[CodeType] = set()
        #: Why a replay could not be counted on to leave memory as it is now.
        self.unfaithful: str | None = None
        self.gaps: list[Gap] = []
        #: When another job last changed an object that this one can reach, by the object's identity.
        self.changed_by_others: dict[object, int] = {}
        #: When the value that replay last put in a place was first written.
        self.restored: dict[tuple[Node, Any], int] = {}
        #: The places of generated values that no finished work has used yet.
        self.first_values: dict[Reach, list[tuple[Node, str]]] = {}
        self.entry: Any = None
        self._reaches: OrderedDict[tuple[int, ...], tuple[Reach, Code]] = OrderedDict()

    def serve(self, entry: Any) -> None:
        """`entry` is the registry's value, from which the job's crew or Flow is built."""
        self.entry = entry
        if add_project(entry):
            kinds.shape_of_class.cache_clear()
        with _memories_lock:
            _memories.add(self)

    def close(self) -> None:
        with _memories_lock:
            _memories.discard(self)

    def others(self) -> list[Memory]:
        with _memories_lock:
            return [memory for memory in _memories if memory is not self]

    @cached_property
    def lasting(self) -> Reach:
        """What was there before the job, and will be there after it."""
        return Reach(Heap(), {"entry": self.entry})

    def outlives_job(self, node: Node) -> bool:
        return node.identity in self.lasting.heap.nodes

    def reach(self, code: Code) -> Reach:
        # A bound method is a new object each time it is looked up.
        parts = (
            (root.__func__, root.__self__) if type(root) is MethodType else (root,) for root in code.roots.values()
        )
        key = tuple(id(part) for each in parts for part in each)
        if key not in self._reaches:
            self._reaches[key] = Reach(self.heap, code.roots), code
        self._reaches.move_to_end(key)
        return self._reaches[key][0]

    def tidy(self) -> None:
        in_use = [watch.reach for watch in self.watches]
        for key, (reach, _) in list(self._reaches.items()):
            if reach not in in_use and len(self._reaches) > _REACHES_KEPT:
                del self._reaches[key]
                self.first_values.pop(reach, None)
                reach.close()
            elif reach not in in_use:
                reach.drop_garbage()

    def hand_over(self, scope: Scope, node: Node, old: Shot, made: list[Edit]) -> None:
        """These edits are in the record of `scope`, so work beside it must not record them again."""
        for watch in self.watches:
            if watch.encloses(scope):
                watch.nested_edits.update((node, edit.key) for edit in made)
            elif (earlier := watch.before.get(node)) and watch.scope is not scope:
                if scope.kind == "step":
                    watch.written_by_steps.update({(node, edit.key): scope.key for edit in made})
                members = edits.applied_to(earlier.members, node.shape.kind, made, old.members)
                if members is not None:
                    watch.before[node] = self.heap.shot_of(node, members)
                elif earlier is old:
                    del watch.before[node]
                else:
                    watch.tangled.add(node)

    def _note_change(self, node: Node, old: Shot) -> None:
        for watch in self.watches:
            if node.born < watch.began and watch.reaches(node):
                watch.before.setdefault(node, old)


class Watch:
    def __init__(self, scope: Scope, code: Code) -> None:
        self.scope, self.code = scope, code
        memory: Memory = scope.run.memory
        self.memory = memory
        self._body = code_of(code.function) if code.function else None
        #: What each changed object held when the work began.
        self.before: dict[Node, Shot] = {}
        #: What calls inside this work changed.
        self.nested_edits: set[tuple[Node, Any]] = set()
        #: The keys of work beside this whose changes could not be told from its own, and objects that both rearranged.
        self.beside: set[str] = set()
        self.tangled: set[Node] = set()
        #: The key of the step beside this work that last wrote to each place.
        self.written_by_steps: dict[tuple[Node, Any], str] = {}
        self.modules = len(sys.modules)
        self._thread: int | None = None
        self._task: asyncio.Task[Any] | None = None
        with memory.lock:
            self.reach = memory.reach(code)
            values = code.values_in(scope, self.reach)
            flow = values.pop("flow")
            self.given = Reach(memory.heap, values, besides=self.reach)
            #: The Flow is one of them only if the work can reach it.
            self.roots = self.given.roots
            if (node := memory.heap.nodes.get(id(flow))) and self.reaches(node):
                self.roots = {"flow": node} | self.roots
            self.look()
            self.began = next(clock)
            memory.bodies.update(filter(None, [self._body]))
            around = [watch for watch in memory.watches if watch.encloses(scope)]
            #: The code around this work that goes on meanwhile, and the line that each has come to.
            self.concurrent = {watch: watch._line(unknown=0) for watch in around if watch.runs_beside_its_calls}
            if around:
                variables = [node for node in (*self.reach.changeable, *self.given.changeable) if node.is_global]
                for watch in around:
                    watch.reach.borrow(variables)
            memory.watches.append(self)

    def enter(self) -> None:
        """Call on the thread, and in the task, that runs the work."""
        self._thread = threading.get_ident()
        self._task = asyncio.current_task() if asyncio._get_running_loop() else None

    def look(self) -> None:
        self.reach.look()
        self.given.look()

    def close(self) -> None:
        with self.memory.lock:
            if self in self.memory.watches:
                self.memory.watches.remove(self)
                self.given.close()
                self.memory.tidy()

    def reaches(self, node: Node) -> bool:
        return node in self.reach.nodes or node in self.given.nodes

    def encloses(self, scope: Scope) -> bool:
        return scope is not self.scope and self.scope in scope.lineage()

    def usage(self, *, with_calls: bool = False, so_far: bool = False, since: float = 0) -> Usage:
        others = () if with_calls else self.memory.bodies
        roots = [*self.given.roots.values(), *self.reach.roots.values(), *(self.reach.borrowed if with_calls else ())]
        selves = [node for name, node in self.roots.items() if name in ("flow", "tool", "self")]
        return Usage(self.memory.heap, roots, selves, self._body, others, (since, self._line() if so_far else inf))

    @cached_property
    def runs_beside_its_calls(self) -> bool:
        named = self.reach.mentioned | self.given.mentioned
        return not RUNS_BESIDE_ITSELF.isdisjoint(named) and not RUNS_BESIDE_ITSELF.isdisjoint(self.usage().mentioned)

    def stop_at_gaps(self, *, even_guarded: bool = False) -> None:
        """Stop the job if this work could come upon a value that replay has not put back."""
        gaps = (gap for gap in self.memory.gaps if even_guarded or not gap.guarded)
        if in_reach := [gap for gap in gaps if self.reaches(gap.node)]:
            with self.memory.lock:
                usage = self.usage()
            for gap in in_reach:
                if gap.node in usage.nodes and usage.reads(gap.names):
                    gap.stop()

    def _line(self, unknown: float = inf) -> float:
        """How far the work has got in its own function."""
        if self._thread is None:
            return 0
        top = sys._current_frames().get(self._thread)
        frames = [frame for frame, _ in traceback.walk_stack(top)] if top and not self._task else []
        awaited: Any = self._task and self._task.get_coro()
        while getattr(awaited, "cr_frame", None):
            frames.append(awaited.cr_frame)
            awaited = awaited.cr_await
        lines = [frame.f_lineno or unknown for frame in frames if frame.f_code is self._body]
        return lines[0] if len(lines) == 1 else unknown
