"""What a function's source says that it may write and read.

Looking at memory shows what changed, but not which of two threads changed it, or whether anyone will read it. Where
there is no source to go by, each answer here is the cautious one.
"""

from __future__ import annotations

import ast
import linecache
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from math import inf
from types import CodeType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from crewledger.flows.engine.users_code import names_in, nested

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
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


_files: WeakKeyDictionary[CodeType, str] = WeakKeyDictionary()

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


def locate(code: CodeType, file: str) -> None:
    """Code that was sent from another process has lost the name of its file."""
    _files[code] = file
    for inner in nested(code):
        locate(inner, file)


@lru_cache(maxsize=4096)
def writes_in(code: CodeType, lines: Lines = EVERY_LINE) -> frozenset[Write]:
    """Those that may run on its way from the first of these lines to the last. Not those of inner functions."""
    if (nodes := _own_nodes(code)) is None:
        return frozenset({Write("any")})
    local = {*code.co_varnames} - {*code.co_cellvars}
    scratch = _scratch_variables(nodes) & local

    def name_of(node: ast.AST) -> str | None:
        name = _name(node)
        return None if isinstance(node, ast.Name) and name in local - scratch else name

    assigned = {_name(each): node.value for node in nodes if isinstance(node, ast.Assign) for each in node.targets}

    def result_of(node: Any, depth: int = 0) -> str | None:
        if isinstance(node, ast.Call):
            return result_of(node.func, depth) or _name(node.func)
        inner = assigned.get(node.id) if isinstance(node, ast.Name) else getattr(node, "value", None)
        return result_of(inner, depth + 1) if isinstance(inner, ast.AST) and depth < 10 else None

    found = set()
    for node in _between(nodes, lines):
        adds = isinstance(_parent(node), ast.AugAssign) and isinstance(getattr(node, "ctx", None), ast.Store)
        if adds and _name(node) not in local:
            found.add(Write("operator", name_of(node), adds=True))
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            if isinstance(node, ast.Attribute | ast.Subscript) and not _is_one_of(node.value, scratch):
                kind = "attribute" if isinstance(node, ast.Attribute) else "item"
                found.add(Write(kind, name_of(node.value), _name(node), adds, result_of(node)))
            elif isinstance(node, ast.Name) and node.id in names_in(code).assigned:
                found.add(Write("variable", None, node.id, adds))
        elif isinstance(node, ast.Attribute) and node.attr in (*_ADDING, *_REMOVING):
            if not _is_one_of(node.value, scratch):
                kind = _ADDING.get(node.attr) or _REMOVING[node.attr]
                found.add(Write(kind, name_of(node.value), None, node.attr in _ADDING, result_of(node)))
        elif isinstance(node, ast.Call) and (_name(node.func) or "").startswith(_CHANGE_ARGUMENT):
            found.add(Write("any"))
    return frozenset(found)


def has_own_record(code: CodeType) -> bool:
    """Whether it is a tool or a declared function, so that a call of it is watched apart from its caller."""
    definition = _parent(nodes[0]) if (nodes := _own_nodes(code)) else None
    decorators = {_name(getattr(each, "func", each)) for each in getattr(definition, "decorator_list", ())}
    return not decorators.isdisjoint(("tool", "effect", "read_only")) and "resumable" not in decorators


def mentioned_in(code: CodeType, line: float = inf) -> frozenset[str]:
    """The names that it may have used by the time it is at `line`. "*" stands for any name."""
    names = names_in(code).mentioned
    if not _INDIRECT.isdisjoint(names):
        return names | {"*"}
    if line == inf or (nodes := _own_nodes(code)) is None:
        return names
    return frozenset(name for node in _between(nodes, (0, line)) if (name := _name(node)))


def reads(codes: Iterable[CodeType], names: Collection[str]) -> bool:
    """Whether any of the code uses one of the names for more than adding to its value or replacing it."""
    return any(not _read_in(code).isdisjoint((*names, "*")) for code in codes)


def levels_only_read(codes: Iterable[CodeType], names: Collection[str]) -> float:
    """How many levels of a nested table under one of these names the code can be seen to leave alone."""
    return min((_levels_in(code, name) for code in codes for name in names), default=inf)


def is_tested(codes: Iterable[CodeType], names: Collection[str | None]) -> bool:
    """Whether any of the code branches on one of the names."""
    tests = (node.test for code in codes for node in _own_nodes(code) or () if isinstance(node, ast.If | ast.IfExp))
    return any((name := _name(part)) and name in names for test in tests for part in ast.walk(test))


def made_on_demand(codes: Collection[CodeType], name: str) -> set[str] | None:
    """If the code assigns `name` when it finds it missing, the names that it tests to find that out."""
    functions = {code.co_name: _own_nodes(code) or [] for code in codes}

    def with_called(nodes: Iterable[ast.AST]) -> list[ast.AST]:
        inside = [each for node in nodes for each in ast.walk(node)]
        return inside + [node for each in inside for node in functions.get(_name(each) or "", ())]

    every = [node for code in codes for node in _own_nodes(code) or ()]
    counters = {_name(node.target) for node in every if isinstance(node, ast.AugAssign)}
    for node in every:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.BoolOp | ast.IfExp):
            test, block = [node.value], list[ast.AST](node.targets)
        elif isinstance(node, ast.If):
            following = getattr(_parent(node), "body", []) if isinstance(node.body[-1], ast.Return) else []
            test, block = [node.test], [*node.body, *node.orelse, *following]  # type: ignore[list-item]
        else:
            continue
        assigned = {_name(each) for each in with_called(block) if isinstance(getattr(each, "ctx", None), ast.Store)}
        tested = {str(_name(each) or getattr(each, "value", "")) for each in with_called(test)} & assigned
        if name in assigned and tested and tested.isdisjoint(counters):
            return {each for each in tested if each}
    return None


@lru_cache(maxsize=4096)
def _read_in(code: CodeType) -> frozenset[str | None]:
    """ "*" stands for any name."""
    mentioned = names_in(code).mentioned
    if not _INDIRECT.isdisjoint(mentioned):
        return frozenset("*")
    if (nodes := _own_nodes(code)) is None:
        return mentioned
    return frozenset(_name(node) for node in nodes if _is_loaded(node) and not _is_only_added_to(node))


def _is_only_added_to(node: ast.AST) -> bool:
    user = _parent(node)
    if isinstance(user, ast.Subscript) and user.value is node:
        return not _is_loaded(user) or _is_only_added_to(user)
    return isinstance(user, ast.Attribute) and user.attr in _ADDING and isinstance(_parent(_parent(user)), ast.Expr)


@lru_cache(maxsize=4096)
def _levels_in(code: CodeType, name: str) -> float:
    mentioned = names_in(code).mentioned
    if name not in mentioned and name not in code.co_varnames:
        return inf if _INDIRECT.isdisjoint(mentioned) else 0
    if (nodes := _own_nodes(code)) is None:
        return 0

    def follow(node: ast.AST, level: int, followed: frozenset[str]) -> float:
        user = _parent(node)
        call = _parent(user) if isinstance(user, ast.Attribute) else user
        called = _name(call.func) if isinstance(call, ast.Call) else None
        if isinstance(user, ast.Subscript) and user.value is node:
            return follow(user, level + 1, followed) if _is_loaded(user) else level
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
        named = [node for node in nodes if _name(node) == name]
        used = (node for node in named if _is_loaded(node) or isinstance(_parent(node), ast.AugAssign))
        return min((follow(node, level, followed) for node in used), default=inf)

    return uses(name, 0, frozenset())


def _between(nodes: list[ast.AST], lines: Lines) -> Iterator[ast.AST]:
    """Any part of a loop may run while another is under way."""
    for node in nodes:
        statement, outer = None, node
        while outer and not isinstance(outer, _FUNCTIONS):
            if isinstance(outer, ast.For | ast.AsyncFor | ast.While) or (not statement and isinstance(outer, ast.stmt)):
                statement = outer
            outer = _parent(outer)
        if not statement or (statement.lineno <= lines[1] and (statement.end_lineno or inf) >= lines[0]):
            yield node


def _scratch_variables(nodes: list[ast.AST]) -> set[str]:
    """Variables that only ever hold a container made on the spot, which is not stored elsewhere."""
    displays = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
    made, other = set(), set()
    for node in nodes:
        if isinstance(node, ast.Name):
            user = _parent(node)
            alone = len(getattr(user, "targets", "1")) == 1
            if not _is_loaded(node) and alone and isinstance(getattr(user, "value", None), displays):
                made.add(node.id)
            elif (
                not _is_loaded(node)
                or isinstance(user, ast.Assign | ast.Dict | ast.List | ast.Tuple | ast.keyword)
                or (isinstance(user, ast.Call) and _name(user.func) not in (*_ONLY_LOOK, *_HAND_OUT_ITEMS, "join"))
            ):
                other.add(node.id)
    return made - other


def _name(node: ast.AST) -> str | None:
    """The last name in an expression such as `self.state["total"]`."""
    if isinstance(node, ast.Subscript):
        key = getattr(node.slice, "value", None) if isinstance(node.slice, ast.Constant) else None
        return key if isinstance(key, str) else None
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def _is_one_of(node: ast.AST, variables: set[str]) -> bool:
    return isinstance(node, ast.Name) and node.id in variables


def _is_loaded(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def _parent(node: ast.AST) -> Any:
    return getattr(node, "parent", None)


@lru_cache(maxsize=4096)
def _own_nodes(code: CodeType) -> list[ast.AST] | None:
    """The syntax of a function's body. None if the file is gone, or has been edited since it was imported."""
    if code.co_name.endswith(("comp>", "<genexpr>")) or "__qualname__" in code.co_names[:3]:
        # A comprehension or a class body is read as part of the function around it.
        return []
    nodes = _functions_in(_files.get(code, code.co_filename)).get((code.co_name, code.co_firstlineno))
    if nodes is None:
        return None
    definitions = {parent for parent in map(_parent, nodes) if isinstance(parent, _FUNCTIONS)}
    spelled = {_name(node) for definition in definitions for node in ast.walk(definition)}
    # Imports and private names are spelled differently in the source, so a few may be missing.
    return nodes if 2 * len(spelled.intersection(code.co_names)) >= len(code.co_names) else None


@lru_cache(maxsize=128)
def _functions_in(filename: str) -> dict[tuple[str, int], list[ast.AST]]:
    try:
        module = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return {}
    functions: dict[tuple[str, int], list[ast.AST]] = {}
    for node in ast.walk(module):
        for child in ast.iter_child_nodes(node):
            vars(child)["parent"] = node
        if isinstance(node, _FUNCTIONS):
            first_line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            functions.setdefault((getattr(node, "name", "<lambda>"), first_line), []).extend(_body(node))
    return functions


def _body(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _FUNCTIONS) and child not in getattr(node, "decorator_list", ()):
            yield child
            yield from _body(child)
