"""The objects that a job's code can reach, each with a copy of what it held when it was last looked at."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import count, filterfalse
from math import inf
from types import CodeType
from typing import Any, NamedTuple

from crewledger.flows.engine.memory import source
from crewledger.flows.engine.memory.kinds import FUNCTION, PER_THREAD, SCALARS, shape_of
from crewledger.flows.engine.memory.shapes import Members, Shape, Variable
from crewledger.flows.engine.memory.snapshots import Snapshots
from crewledger.flows.engine.users_code import is_users_function, module_name, names_in, nested

#: A container with more items than this is not looked at if the source shows that no code changes it.
_LARGE = 1000
_PLAIN_CONTAINERS = frozenset({dict, list, set, tuple, frozenset})

#: Orders what happens in all the jobs of a process.
clock = count(1)


class Shot(NamedTuple):
    members: Members
    children: list[Node]


class Node:
    __slots__ = ("born", "changes", "identity", "links", "names", "reaches", "shape", "shot", "value")

    def __init__(self, value: Any, identity: object, shape: Shape, born: int) -> None:
        self.value, self.identity, self.shape = value, identity, shape
        #: When a change brought it into reach; 0 if it was there before.
        self.born = born
        self.shot: Shot = _UNOPENED
        #: How many times it has been found changed.
        self.changes = 0
        self.links: dict[str, Node] = {}
        #: The variables, attributes and keys under which it is held.
        self.names: tuple[str, ...] = ()
        self.reaches: list[Reach] = []

    @property
    def is_global(self) -> bool:
        return type(self.value) is Variable and type(self.value.home) is dict


_UNOPENED = Shot([], [])


class Heap:
    def __init__(self, on_change: Callable[[Node, Shot], None] = lambda *_: None) -> None:
        self.nodes: dict[object, Node] = {}
        #: The globals of the modules met so far. A function that was sent to this process has a copy of its own.
        self.namespaces: dict[str, dict[str, Any]] = {}
        #: The objects of which there is no telling whether they have changed.
        self.blind: set[Node] = set()
        self._on_change = on_change

    def node(self, value: Any, born: int = 0) -> Node | None:
        identity = value.identity if type(value) is Variable else id(value)
        if (node := self.nodes.get(identity)) is None and (shape := shape_of(value)):
            node = self.nodes[identity] = Node(value, identity, shape, born)
            if node.is_global:
                self.name_of(value.home)
        return node

    def name_of(self, namespace: dict[str, Any]) -> str:
        name = module_name(namespace)
        while self.namespaces.setdefault(name, namespace) is not namespace:
            name += "'"
        return name

    def open(self, node: Node) -> None:
        """Look at an object for the first time."""
        node.shot = self._shot(node, node.born)
        try:
            self._link(node)
        except Exception:
            self.blind.add(node)

    def relink(self, node: Node) -> None:
        """A function leads to more once the modules that it imports are there."""
        self._link(node)
        for reach in node.reaches.copy():
            reach.add(node.links.values())

    def _link(self, node: Node) -> None:
        for name, value in node.shape.links(node.value).items():
            if type(value) not in SCALARS and (child := self.node(value, node.born)):
                node.links[name] = child
                _add_name(child, name.rpartition(".")[2])

    def look(self, nodes: Iterable[Node]) -> None:
        self.update(self.changed(nodes))

    def changed(self, nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if not _is_unchanged(node) and node not in self.blind]

    def update(self, changed: list[Node]) -> None:
        """Bring the copies of these objects up to date, and report each."""
        for node in changed:
            old, node.shot = node.shot, self._shot(node, next(clock))
            node.changes += 1
            self._on_change(node, old)
            if old.children != node.shot.children:
                for reach in node.reaches:
                    reach.follow(node, old)

    def shot_of(self, node: Node, members: Members, born: int = 0) -> Shot:
        children = []
        if type(members) is not dict:
            if not SCALARS.issuperset(map(type, members)):
                known = self.nodes.get
                children = [child for each in members if (child := known(id(each)) or self.node(each, born))]
        elif not SCALARS.issuperset(map(type, members.values())):
            watches, value = node.shape.watches, node.value
            for key, member in members.items():
                if type(member) not in SCALARS and watches(value, key) and (child := self.node(member, born)):
                    children.append(child)
                    _add_name(child, key)
        return Shot(members, children)

    def _shot(self, node: Node, born: int) -> Shot:
        try:
            return self.shot_of(node, node.shape.members(node.value), born)
        except Exception:
            self.blind.add(node)
            return Shot([], [])


class Reach:
    """All that can be reached from some named values, other than what `besides` holds. It follows their changes."""

    def __init__(self, heap: Heap, roots: dict[str, Any], besides: Reach | None = None) -> None:
        self.heap, self._besides = heap, besides.nodes if besides else set()
        self.roots = {name: node for name, value in roots.items() if (node := heap.node(value))}
        #: Global variables that calls inside this work named, and the work itself did not.
        self.borrowed: dict[Node, None] = {}
        self.nodes: set[Node] = set()
        self.changeable: list[Node] = []
        self.functions: list[Node] = []
        self._per_thread: list[Node] = []
        #: The names in those functions.
        self.mentioned: set[str] = set()
        self._may_hold_garbage = False
        self._snapshots: Snapshots[Node] = Snapshots()
        self.add(self.roots.values())

    def look(self) -> None:
        """Bring the copies of all that it holds up to date."""
        if self.changeable:
            self._snapshots.look(self._compare)

    def _compare(self, suspects: list[Node]) -> None:
        if len(changed := self.heap.changed(suspects)) > 1:
            # Records list their changes in this order, which must not depend on how the objects were grouped.
            changed = list(filter(set(changed).__contains__, self.changeable))
        self.heap.update(changed)

    def codes(self) -> Iterator[CodeType]:
        waiting = [node.value.__code__ for node in self.functions]
        while waiting:
            yield (code := waiting.pop())
            waiting += nested(code)

    def per_thread(self) -> dict[str, Any]:
        """What the context variables and thread-local objects in reach hold for the caller."""
        return {f"local {'.'.join(node.names[:1])}": PER_THREAD.current(node.value) for node in self._per_thread}

    def borrow(self, variables: Iterable[Node]) -> None:
        if new := [node for node in variables if node not in self.nodes]:
            self.borrowed.update(dict.fromkeys(new))
            self.add(new)

    def follow(self, node: Node, old: Shot) -> None:
        children = node.shot.children
        if children[: len(old.children)] == old.children:
            self.add(children[len(old.children) :], node)
        else:
            self._may_hold_garbage |= not set(children).issuperset(old.children)
            self.add(children, node)

    def drop_garbage(self) -> None:
        """Drop our references to objects that the job no longer holds, so they are freed as in plain CrewAI."""
        if self._may_hold_garbage:
            self._may_hold_garbage = False
            live, waiting = set(), [*self.roots.values(), *self.borrowed]
            while waiting:
                if (node := waiting.pop()) not in live:
                    live.add(node)
                    waiting += (*node.shot.children, *node.links.values())
            self._drop(self.nodes - live)

    def close(self) -> None:
        self._drop(self.nodes.copy())

    def _drop(self, nodes: set[Node]) -> None:
        self.nodes -= nodes
        self.functions = list(filterfalse(nodes.__contains__, self.functions))
        if self.changeable:
            self.changeable = list(filterfalse(nodes.__contains__, self.changeable))
            self._snapshots.drop(nodes)
        for node in nodes:
            node.reaches.remove(self)
            if not node.reaches and self.heap.nodes.get(node.identity) is node:
                del self.heap.nodes[node.identity]
                self.heap.blind.discard(node)

    def add(self, nodes: Iterable[Node], holder: Node | None = None) -> None:
        waiting = deque((node, holder) for node in nodes)
        tables: list[Node] = []
        while waiting or tables:
            if not waiting:
                # Only now is all the code known that might write to them.
                codes = list(self.codes())
                waiting += ((table, None) for table in tables if not _is_only_read(table, codes))
                tables = []
                continue
            node, holder = waiting.popleft()
            if node in self.nodes or node in self._besides:
                continue
            if holder and holder.shape.kind in ("variable", "attribute") and _is_large(node.value):
                tables.append(node)
                continue
            if node.shot is _UNOPENED:
                self.heap.open(node)
            self.heap.nodes.setdefault(node.identity, node)
            self.nodes.add(node)
            node.reaches.append(self)
            if node.shape.kind != "fixed":
                self.changeable.append(node)
                self._snapshots.add(node)
            elif node.shape is PER_THREAD:
                self._per_thread.append(node)
            elif node.shape is FUNCTION and is_users_function(node.value):
                self.functions.append(node)
                self.mentioned |= names_in(node.value.__code__).mentioned
            waiting += [(child, node) for child in (*node.shot.children, *node.links.values())]


def _is_unchanged(node: Node) -> bool:
    try:
        return node.shape.is_unchanged(node.value, node.shot.members)
    except Exception:
        return False


def _add_name(node: Node, name: object) -> None:
    if type(name) is str and name not in node.names and len(node.names) < 50:
        node.names += (name,)


def _is_large(value: Any) -> bool:
    return type(value) in _PLAIN_CONTAINERS and len(value) > _LARGE


def _is_only_read(table: Node, codes: list[CodeType]) -> bool:
    if "state" in table.names or not (levels := source.levels_only_read(codes, table.names)):
        return False
    return levels == inf or levels >= _nesting(_Same(table.value))


class _Same:
    """A key that stands for one very table, for as long as that keeps its size."""

    def __init__(self, table: Any) -> None:
        self.table, self._size = table, len(table)

    def __hash__(self) -> int:
        return id(self.table)

    def __eq__(self, other: Any) -> bool:
        return self.table is other.table and self._size == other._size


@lru_cache(maxsize=8)
def _nesting(key: _Same) -> float:
    """How many levels of a table can change: 1 for a dict of numbers, 2 for a list of such dicts."""
    level = [key.table]
    for depth in range(1, 6):
        members = gc.get_referents(*level)
        kinds = set(map(type, members)) - SCALARS
        level = [each for each in members if type(each) in kinds and shape_of(each)] if kinds else []
        if not level:
            return depth
        if not _PLAIN_CONTAINERS.issuperset(map(type, level)):
            break
    return inf
