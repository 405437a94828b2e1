"""What a function's source says that it may write and read.

Looking at memory shows what changed, but not which of two threads changed it, or whether anyone will read it. Where
there is no source to go by, each answer here is the cautious one.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from math import inf
from types import CodeType
from typing import Any, NamedTuple

from crewledger.flows.engine.memory.syntax import FUNCTIONS, is_loaded, is_one_of, name_in, own_nodes, parent_of
from crewledger.flows.engine.users_code import names_in

_ADDING = {
    **dict.fromkeys(("append", "appendleft", "extend", "extendleft", "insert"), "sequence"),
    "add": "set",
    "setdefault": "item",
    "update": "any",
}
_REMOVING = {
    **dict.fromkeys(("sort", "reverse", "popleft", "rotate"), "sequence"),
    **dict.fromkeys(("discard", "difference_update", "intersection_update", "symmetric_difference_update"), "set"),
    **dict.fromkeys(("popitem", "move_to_end", "subtract"), "item"),
    **dict.fromkeys(("pop", "remove", "clear"), "any"),
}
#: Functions of the standard library that change their first argument.
_CHANGE_ARGUMENT = ("setattr", "delattr", "__setattr__", "__setitem__", "setitem", "shuffle", "heap", "insort")
#: With these, code can reach a value without naming it.
_INDIRECT = frozenset({"getattr", "vars", "globals", "__dict__", "eval", "exec", "attrgetter", "model_dump"})
_ONLY_LOOK = ("len", "str", "repr", "bool", "print", "dumps", "index", "count")
_HAND_OUT_ITEMS = ("sorted", "list", "dict", "set", "min", "max", "sum", "enumerate", "items", "keys", "values", "copy")


Lines = tuple[float, float]
EVERY_LINE: Lines = (0, inf)


class Write(NamedTuple):
    """A statement that changes an object."""

    #: "attribute", "item", "variable", "sequence", "set", "operator" (such as `+=`) or "any".
    kind: str
    #: The name by which it gets the object. None if that could be any object.
    receiver: str | None = None
    #: The attribute or key, if the statement spells it out.
    key: str | None = None
    #: Whether it only adds to what is there.
    adds: bool = False
    #: The function whose result it starts from, as in `store()["rows"].append(row)`.
    result_of: str | None = None


@lru_cache(maxsize=4096)
def writes_in(code: CodeType, lines: Lines = EVERY_LINE) -> frozenset[Write]:
    """Those that may run on its way from the first of these lines to the last. Not those of inner functions."""
    if (nodes := own_nodes(code)) is None:
        return frozenset({Write("any")})
    local = {*code.co_varnames} - {*code.co_cellvars}
    scratch = _scratch_variables(nodes) & local

    def name_of(node: ast.AST) -> str | None:
        name = name_in(node)
        return None if isinstance(node, ast.Name) and name in local - scratch else name

    assigned = {name_in(each): node.value for node in nodes if isinstance(node, ast.Assign) for each in node.targets}

    def result_of(node: Any, depth: int = 0) -> str | None:
        if isinstance(node, ast.Call):
            return result_of(node.func, depth) or name_in(node.func)
        inner = assigned.get(node.id) if isinstance(node, ast.Name) else getattr(node, "value", None)
        return result_of(inner, depth + 1) if isinstance(inner, ast.AST) and depth < 10 else None

    found = set()
    for node in _between(nodes, lines):
        adds = isinstance(parent_of(node), ast.AugAssign) and isinstance(getattr(node, "ctx", None), ast.Store)
        if adds and name_in(node) not in local:
            found.add(Write("operator", name_of(node), adds=True))
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            if isinstance(node, ast.Attribute | ast.Subscript) and not is_one_of(node.value, scratch):
                kind = "attribute" if isinstance(node, ast.Attribute) else "item"
                found.add(Write(kind, name_of(node.value), name_in(node), adds, result_of(node)))
            elif isinstance(node, ast.Name) and node.id in names_in(code).assigned:
                found.add(Write("variable", None, node.id, adds))
        elif isinstance(node, ast.Attribute) and node.attr in (*_ADDING, *_REMOVING):
            if not is_one_of(node.value, scratch):
                kind = _ADDING.get(node.attr) or _REMOVING[node.attr]
                found.add(Write(kind, name_of(node.value), None, node.attr in _ADDING, result_of(node)))
        elif isinstance(node, ast.Call) and (name_in(node.func) or "").startswith(_CHANGE_ARGUMENT):
            found.add(Write("any"))
    return frozenset(found)


def has_own_record(code: CodeType) -> bool:
    """Whether it is a tool or a declared function, so that a call of it is watched apart from its caller."""
    definition = parent_of(nodes[0]) if (nodes := own_nodes(code)) else None
    decorators = {name_in(getattr(each, "func", each)) for each in getattr(definition, "decorator_list", ())}
    return not decorators.isdisjoint(("tool", "effect", "read_only")) and "resumable" not in decorators


def mentioned_in(code: CodeType, line: float = inf) -> frozenset[str]:
    """The names that it may have used by the time it is at `line`. "*" stands for any name."""
    names = names_in(code).mentioned
    if not _INDIRECT.isdisjoint(names):
        return names | {"*"}
    if line == inf or (nodes := own_nodes(code)) is None:
        return names
    return frozenset(name for node in _between(nodes, (0, line)) if (name := name_in(node)))


def reads(codes: Iterable[CodeType], names: Collection[str]) -> bool:
    """Whether any of the code uses one of the names for more than adding to its value or replacing it."""
    return any(not _read_in(code).isdisjoint((*names, "*")) for code in codes)


def is_read_after(code: CodeType, name: str, line: int) -> bool:
    """Whether a local variable's value may be used again, once the call at `line` has had it."""
    if not (nodes := own_nodes(code)) or name in code.co_cellvars or name in code.co_freevars:
        return True
    uses = [node for node in _between(nodes, (line, inf)) if isinstance(node, ast.Name) and node.id == name]
    # In a loop, the uses above the call are of the next value, if the loop gives the variable one.
    is_renewed = any(not is_loaded(node) and node.lineno < line for node in uses)
    return sum(is_loaded(node) and not (is_renewed and node.lineno < line) for node in uses) > 1


def levels_only_read(codes: Iterable[CodeType], names: Collection[str]) -> float:
    """How many levels of a nested table under one of these names the code can be seen to leave alone."""
    return min((_levels_in(code, name) for code in codes for name in names), default=inf)


def is_tested(codes: Iterable[CodeType], names: Collection[str | None]) -> bool:
    """Whether any of the code branches on one of the names."""
    tests = (node.test for code in codes for node in own_nodes(code) or () if isinstance(node, ast.If | ast.IfExp))
    return any((name := name_in(part)) and name in names for test in tests for part in ast.walk(test))


def cleans_up(code: CodeType) -> bool:
    """Whether some of it runs even when a stop passes through."""
    if code.co_name in ("__exit__", "__aexit__") or (nodes := own_nodes(code)) is None:
        return True
    handlers = [node.type for node in nodes if isinstance(node, ast.ExceptHandler)]
    catches_all = any(kind is None or name_in(kind) == "BaseException" for kind in handlers)
    return catches_all or any(getattr(node, "finalbody", None) for node in nodes)


def made_on_demand(codes: Collection[CodeType], name: str) -> set[str] | None:
    """If the code assigns `name` when it finds it missing, the names that it tests to find that out."""
    functions = {code.co_name: own_nodes(code) or [] for code in codes}

    def with_called(nodes: Iterable[ast.AST]) -> list[ast.AST]:
        inside = [each for node in nodes for each in ast.walk(node)]
        return inside + [node for each in inside for node in functions.get(name_in(each) or "", ())]

    every = [node for code in codes for node in own_nodes(code) or ()]
    counters = {name_in(node.target) for node in every if isinstance(node, ast.AugAssign)}
    for node in every:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.BoolOp | ast.IfExp):
            test, block = [node.value], list[ast.AST](node.targets)
        elif isinstance(node, ast.If):
            following = getattr(parent_of(node), "body", []) if isinstance(node.body[-1], ast.Return) else []
            test, block = [node.test], [*node.body, *node.orelse, *following]  # type: ignore[list-item]
        else:
            continue
        assigned = {name_in(each) for each in with_called(block) if isinstance(getattr(each, "ctx", None), ast.Store)}
        tested = {str(name_in(each) or getattr(each, "value", "")) for each in with_called(test)} & assigned
        if name in assigned and tested and tested.isdisjoint(counters):
            return {each for each in tested if each}
    return None


@lru_cache(maxsize=4096)
def _read_in(code: CodeType) -> frozenset[str | None]:
    """ "*" stands for any name."""
    mentioned = names_in(code).mentioned
    if not _INDIRECT.isdisjoint(mentioned):
        return frozenset("*")
    if (nodes := own_nodes(code)) is None:
        return mentioned
    return frozenset(name_in(node) for node in nodes if is_loaded(node) and not _is_only_added_to(node))


def _is_only_added_to(node: ast.AST) -> bool:
    user = parent_of(node)
    if isinstance(user, ast.Subscript) and user.value is node:
        return not is_loaded(user) or _is_only_added_to(user)
    return isinstance(user, ast.Attribute) and user.attr in _ADDING and isinstance(parent_of(parent_of(user)), ast.Expr)


@lru_cache(maxsize=4096)
def _levels_in(code: CodeType, name: str) -> float:
    mentioned = names_in(code).mentioned
    if name not in mentioned and name not in code.co_varnames:
        return inf if _INDIRECT.isdisjoint(mentioned) else 0
    if (nodes := own_nodes(code)) is None:
        return 0

    def follow(node: ast.AST, level: int, followed: frozenset[str]) -> float:
        user = parent_of(node)
        call = parent_of(user) if isinstance(user, ast.Attribute) else user
        called = name_in(call.func) if isinstance(call, ast.Call) else None
        if isinstance(user, ast.Subscript) and user.value is node:
            return follow(user, level + 1, followed) if is_loaded(user) else level
        if called == "get" and call is not user:
            return follow(call, level + 1, followed)
        if isinstance(user, ast.Compare | ast.FormattedValue | ast.If | ast.UnaryOp) or called in _ONLY_LOOK:
            return inf
        if getattr(user, "iter", None) is node or called in _HAND_OUT_ITEMS:
            return level + 1
        alias = (
            getattr(user.targets[0], "id", None) if isinstance(user, ast.Assign) and len(user.targets) == 1 else None
        )
        if alias in code.co_varnames and alias not in (*code.co_cellvars, *followed):
            return uses(str(alias), level, followed | {str(alias)})
        return level

    def uses(name: str, level: int, followed: frozenset[str]) -> float:
        named = [node for node in nodes if name_in(node) == name]
        used = (node for node in named if is_loaded(node) or isinstance(parent_of(node), ast.AugAssign))
        return min((follow(node, level, followed) for node in used), default=inf)

    return uses(name, 0, frozenset())


def _between(nodes: list[ast.AST], lines: Lines) -> Iterator[ast.AST]:
    """Any part of a loop may run while another is under way."""
    for node in nodes:
        statement, outer = None, node
        while outer and not isinstance(outer, FUNCTIONS):
            if isinstance(outer, ast.For | ast.AsyncFor | ast.While) or (not statement and isinstance(outer, ast.stmt)):
                statement = outer
            outer = parent_of(outer)
        if not statement or (statement.lineno <= lines[1] and (statement.end_lineno or inf) >= lines[0]):
            yield node


def _scratch_variables(nodes: list[ast.AST]) -> set[str]:
    """Variables that only ever hold a container made on the spot, which is not stored elsewhere."""
    displays = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
    made, other = set(), set()
    for node in nodes:
        if isinstance(node, ast.Name):
            user = parent_of(node)
            alone = len(getattr(user, "targets", "1")) == 1
            if not is_loaded(node) and alone and isinstance(getattr(user, "value", None), displays):
                made.add(node.id)
            elif (
                not is_loaded(node)
                or isinstance(user, ast.Assign | ast.Dict | ast.List | ast.Tuple | ast.keyword)
                or (isinstance(user, ast.Call) and name_in(user.func) not in (*_ONLY_LOOK, *_HAND_OUT_ITEMS, "join"))
            ):
                other.add(node.id)
    return made - other
