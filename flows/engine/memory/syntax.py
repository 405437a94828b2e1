"""Finding the syntax tree of a function that has been loaded."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from crewledger.flows.engine.users_code import nested, parse

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_files: WeakKeyDictionary[CodeType, str] = WeakKeyDictionary()


def locate(code: CodeType, file: str) -> None:
    """Code that was sent from another process has lost the name of its file."""
    _files[code] = file
    for inner in nested(code):
        locate(inner, file)


def name_in(node: ast.AST) -> str | None:
    """The last name in an expression such as `self.state["total"]`."""
    if isinstance(node, ast.Subscript):
        key = getattr(node.slice, "value", None) if isinstance(node.slice, ast.Constant) else None
        return key if isinstance(key, str) else None
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def is_one_of(node: ast.AST, variables: set[str]) -> bool:
    return isinstance(node, ast.Name) and node.id in variables


def is_loaded(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def parent_of(node: ast.AST) -> Any:
    return getattr(node, "parent", None)


@lru_cache(maxsize=4096)
def own_nodes(code: CodeType) -> list[ast.AST] | None:
    """The syntax of a function's body. None if the file is gone, or has been edited since it was imported."""
    if code.co_name.endswith(("comp>", "<genexpr>")) or "__qualname__" in code.co_names[:3]:
        # A comprehension or a class body is read as part of the function around it.
        return []
    nodes = _functions_in(_files.get(code, code.co_filename)).get((code.co_name, code.co_firstlineno))
    if nodes is None:
        return None
    definitions = {parent for parent in map(parent_of, nodes) if isinstance(parent, FUNCTIONS)}
    spelled = {name_in(node) for definition in definitions for node in ast.walk(definition)}
    # Imports and private names are spelled differently in the source, so a few may be missing.
    return nodes if 2 * len(spelled.intersection(code.co_names)) >= len(code.co_names) else None


@lru_cache(maxsize=128)
def _functions_in(filename: str) -> dict[tuple[str, int], list[ast.AST]]:
    try:
        module = parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return {}
    functions: dict[tuple[str, int], list[ast.AST]] = {}
    for node in ast.walk(module):
        for child in ast.iter_child_nodes(node):
            vars(child)["parent"] = node
        if isinstance(node, FUNCTIONS):
            first_line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            functions.setdefault((getattr(node, "name", "<lambda>"), first_line), []).extend(_body(node))
    return functions


def _body(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, FUNCTIONS) and child not in getattr(node, "decorator_list", ()):
            yield child
            yield from _body(child)
