"""The part of a reach that one piece of work uses, going by the names in its code."""

from __future__ import annotations

from collections.abc import Collection
from types import CodeType
from typing import Any

from crewledger.flows.engine.memory import source
from crewledger.flows.engine.memory.edits import ABSENT
from crewledger.flows.engine.memory.heap import Heap, Node
from crewledger.flows.engine.memory.kinds import CLASS, FUNCTION
from crewledger.flows.engine.memory.shapes import FIELDS_SET
from crewledger.flows.engine.memory.source import EVERY_LINE, Lines, Write
from crewledger.flows.engine.users_code import is_users_function, nested

#: They write to the object that is being made, which is nobody else's yet.
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")
#: Code that has one of these names in it may go on while a call that it made is in flight.
RUNS_BESIDE_ITSELF = frozenset(
    {
        *("gather", "create_task", "ensure_future", "TaskGroup", "as_completed", "wait", "shield", "start_soon"),
        *("Thread", "Timer", "submit", "ThreadPoolExecutor", "ThreadPool", "run_in_executor", "Parallel", "map"),
        *("wait_for", "execute_async", "stream", "call_soon", "call_later", "run_coroutine_threadsafe"),
    }
)
_KINDS_WRITTEN = {"attribute": ("attribute",), "item": ("item", "sequence", "attribute"), "variable": ("variable",)}


class Usage:
    """Of `start`, only these `lines` count. The functions in `others` have records of their own, and are left out."""

    def __init__(
        self,
        heap: Heap,
        roots: list[Node],
        selves: list[Node],
        start: CodeType | None,
        others: Collection[CodeType],
        lines: Lines,
    ) -> None:
        self._heap, self._start, self._others = heap, start, others
        self.nodes: set[Node] = set()
        self.codes: set[CodeType] = set()
        self.mentioned: set[str] = set()
        self._writes: set[Write] = set()
        self._selves = selves
        if start:
            self._add_code(start, lines)
        self._explore(roots)

    def reads(self, names: Collection[str]) -> bool:
        return source.reads(self.codes, names)

    def could_write(self, node: Node, key: Any) -> bool:
        if node not in self.nodes:
            return False
        if node.shape.sealed or node.shape.kind == "whole":
            return True
        return any(self._fits(write, node, key) for write in self._writes)

    def assigns(self, node: Node, key: str) -> bool:
        return any(write.key == key and self._fits(write, node, key) for write in self._writes)

    def writes_by_name(self, node: Node) -> list[Write]:
        """The statements that name this very object."""
        named = [write for write in self._writes if write.receiver in node.names]
        if node.shape.kind == "variable":
            home = node.value.home
            module = str(home.get("__name__")).rpartition(".")[2] if node.is_global else None
            assigning = (write for write in self._writes if write.key == node.value.name)
            named = [write for write in assigning if write.kind == "variable" or (module and write.receiver == module)]
        return named if node in self.nodes else []

    def writes_to_results_of(self, node: Node) -> bool:
        """Whether the code changes what a cached function returns, or something inside that."""
        if any(write.result_of in node.names for write in self._writes):
            return True
        objects = [child for child in node.shot.children if child.shape.kind == "attribute"]
        fields = {name for each in objects for name in each.shot.members}
        return any(
            write.receiver in fields or (write.receiver is None and write.key in fields) for write in self._writes
        )

    def _fits(self, write: Write, node: Node, key: Any) -> bool:
        kind = node.shape.kind
        if kind == "variable":
            return write.key == key or write == Write("any")
        if write.kind == "operator":
            return kind != "attribute" and (write.receiver in node.names or (write.receiver is None and key is ABSENT))
        if write.kind != "any" and kind not in _KINDS_WRITTEN.get(write.kind, (write.kind,)):
            return False
        if write.key is not None and (kind == "sequence" or not (key is ABSENT or key in (write.key, FIELDS_SET))):
            return False
        # A name that holds nothing may be a property, which could give any object.
        return write.receiver in (None, *node.names) or not self._holds_something(write.receiver)

    def _holds_something(self, name: str | None) -> bool:
        return any(name in node.names and node.shape.kind != "fixed" for node in self.nodes)

    def _is_left_out(self, code: CodeType) -> bool:
        return bool(self._others) and (code in self._others or source.has_own_record(code))

    def _add_code(self, code: CodeType, lines: Lines = EVERY_LINE) -> None:
        if code not in self.codes and (code is self._start or not self._is_left_out(code)):
            self.codes.add(code)
            self.mentioned |= source.mentioned_in(code, lines[1])
            if code.co_name not in _CONSTRUCTORS:
                self._writes |= source.writes_in(code, lines)
            for inner in nested(code):
                if inner.co_firstlineno <= lines[1]:
                    self._add_code(inner)

    def _explore(self, waiting: list[Node]) -> None:
        unnamed: list[tuple[str, Node]] = []
        while waiting:
            node = waiting.pop()
            if node not in self.nodes:
                self.nodes.add(node)
                unnamed += self._ways_on(node, waiting)
            if not waiting:
                named = {name for name, _ in unnamed if name in self.mentioned or "*" in self.mentioned}
                waiting += [child for name, child in unnamed if name in named]
                unnamed = [way for way in unnamed if way[0] not in named]

    def _ways_on(self, node: Node, waiting: list[Node]) -> list[tuple[str, Node]]:
        """Add to `waiting` what is used in any case, and return what is used only if its name comes up."""
        if node.shape is FUNCTION and is_users_function(node.value):
            self._add_code(code := node.value.__code__)
            ways = [(name.rpartition(".")[2], link) for name, link in node.links.items()] if code in self.codes else []
        elif node.shape is CLASS or (node in self._selves and node.shape.kind == "attribute"):
            members = dict(node.shot.members or {})
            found = ((name, self._heap.nodes.get(id(member))) for name, member in members.items())
            ways = [(name, child) for name, child in found if child] + list(node.links.items())
        else:
            waiting += (*node.shot.children, *node.links.values())
            return []
        implied = [way for way in ways if way[0].startswith("__") and way[0] not in _CONSTRUCTORS]
        waiting += [child for _, child in implied]
        # What a class does for its new objects counts only where the class is called.
        return [(node.value.__name__ if name in _CONSTRUCTORS else name, child) for name, child in ways]
