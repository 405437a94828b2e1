"""Where an object is, in a form that leads to its counterpart in another process.

A path starts with the name of a root, or with {"global": [module, name]}. Each later step is an attribute, a text key,
an index, {"key": tree} for any other key, or {"via": name} for a link such as a function's closure.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import compress, count, repeat
from operator import is_
from typing import Any

from crewledger.flows.engine.memory.code_shapes import PROCESS
from crewledger.flows.engine.memory.heap import Heap, Node, Shot
from crewledger.flows.engine.memory.kinds import shape_of
from crewledger.flows.engine.memory.shapes import Variable
from crewledger.receipts import codec

Path = list[Any]
STATE = ["flow", "state"]
_PROCESS = "process"


class Paths:
    """The places that objects had when a piece of work began. The search goes only as far as it is asked to."""

    def __init__(
        self, heap: Heap, roots: dict[str, Node], borrowed: Iterable[Node], before: Mapping[Node, Shot]
    ) -> None:
        self._heap, self._before = heap, before
        self._names = {node: name for name, node in reversed(roots.items())}
        self._parents: dict[Node, Node | None] = {}
        self._search = self._explore(roots, borrowed)

    def chain(self, node: Node) -> list[Node] | None:
        """The objects from a root down to this one. None if it was out of reach, as a new object is."""
        while node not in self._parents:
            if not next(self._search, False):
                return None
        chain = [node]
        while not _is_a_start(chain[-1]) and (parent := self._parents[chain[-1]]):
            chain.append(parent)
        return chain[::-1]

    def path(self, chain: list[Node]) -> Path:
        first = chain[0]
        start: Any = _PROCESS if first.value is PROCESS else self._names.get(first)
        if first.is_global:
            start = {"global": [self._heap.name_of(first.value.home), first.value.name]}
        return [start, *map(self.step, chain, chain[1:])]

    def step(self, parent: Node, child: Node) -> Any:
        members = self.shot(parent).members
        keyed = type(members) is dict
        holds = map(is_, members.values() if keyed else members, repeat(child.value))
        for key in compress(members if keyed else count(), holds):
            if not keyed or parent.shape.watches(parent.value, key):
                return as_step(key) if keyed else key
        return {"via": next(name for name, link in parent.links.items() if link is child)}

    def shot(self, node: Node) -> Shot:
        return self._before.get(node) or node.shot

    def _explore(self, roots: dict[str, Node], borrowed: Iterable[Node]) -> Iterator[bool]:
        """Prefers paths that last: through the state, then through other data, and only then through code."""
        state, data, code, hidden = queues = [deque[Node]() for _ in range(4)]
        for nodes, queue in ((roots.values(), data), (borrowed, code)):
            queue += (fresh := [node for node in nodes if node not in self._parents])
            self._parents.update(dict.fromkeys(fresh))
        if (flow := roots.get("flow")) and (held := self._heap.nodes.get(id(self.shot(flow).members.get("state")))):
            self._parents[held] = flow
            state.append(held)
        yield True
        while any(queues):
            queue = next(filter(None, queues))
            node = queue.popleft()
            if not is_open(node) and queue is not hidden:
                hidden.append(node)
                continue
            found = False
            for children, onto in ((self.shot(node).children, queue), (node.links.values(), code)):
                for child in children:
                    if child not in self._parents:
                        self._parents[child], found = node, True
                        (hidden if queue is hidden else onto).append(child)
            if found:
                yield True


def is_open(node: Node) -> bool:
    """Whether what an object holds can be found again by a path."""
    return not node.shape.sealed and not isinstance(node.value, set | frozenset)


def as_step(key: Any) -> Any:
    return key if type(key) is str else {"key": codec.encode(key, "its key")}


def as_key(step: Any) -> Any:
    return codec.decode(step["key"]) if type(step) is dict else step


def resolve(heap: Heap, roots: Mapping[str, Any], path: Path) -> Iterator[Any]:
    """The live objects along a path. Raises LookupError where it leads nowhere."""
    start = path[0]
    if type(start) is dict:
        module, name = start["global"]
        value: Any = Variable(heap.namespaces.get(module) or vars(sys.modules[module]), name)
    else:
        value = PROCESS if start == _PROCESS else roots[start]
    yield value
    for step in path[1:]:
        if (shape := shape_of(value)) is None:
            raise LookupError(step)
        if type(step) is dict and "via" in step:
            value = shape.links(value)[step["via"]]
        else:
            members = value if type(value) in (dict, list) else shape.members(value)
            try:
                value = members[as_key(step)]
            except TypeError:
                raise LookupError(step) from None
        yield value


def describe(path: Path) -> str:
    """As the user's code would spell it. A key that is no plain name is data, which a job's error may not show."""
    words = [path[0]["global"][0] if type(path[0]) is dict else path[0]]
    for step in path[1:]:
        if type(step) is str and step.isidentifier():
            words.append(f".{step}")
        elif type(step) is not dict or "via" not in step:
            words.append(f"[{step}]" if type(step) is int else "[...]")
    return "".join(words).replace("flow.state", "state", 1)


def _is_a_start(node: Node) -> bool:
    return node.is_global or node.value is PROCESS
