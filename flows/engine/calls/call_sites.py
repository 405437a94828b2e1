"""Where in the user's source an effect is called. This tells an edited argument from a different call of that name."""

from __future__ import annotations

import ast
import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType

from crewledger.flows.engine.matching.literals import digest
from crewledger.flows.engine.memory.syntax import name_in, own_nodes, parent_of
from crewledger.flows.engine.users_code import code_of, is_users_module, names_in

_LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def leading_to(callee: str, caller: str) -> str | None:
    """A digest of the calls in progress from the function `caller` down to `callee`, if each has a place of its own.

    It outlasts an edit of their arguments, but not one that adds, removes or changes another call of the same name.
    """
    sites = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        if is_users_module(str(frame.f_globals.get("__name__")), code.co_filename):
            if not (site := _site(code, frame.f_lineno, callee)):
                break
            sites.append(site)
            if (callee := code.co_name) == caller:
                return digest(" ".join(sites))
        frame = frame.f_back
    return None


def names_digest(function: object) -> str:
    """Changes when a call is moved out of the function, or into it."""
    code = code_of(function)
    return _digest_of_names(names_in(code).mentioned) if code else ""


@lru_cache(maxsize=4096)
def _digest_of_names(names: frozenset[str]) -> str:
    return digest(" ".join(sorted(names)))


@lru_cache(maxsize=4096)
def _site(code: CodeType, line: int, callee: str) -> str | None:
    nodes = own_nodes(code) or []
    loads = (each for each in dis.get_instructions(code) if each.opname.startswith("LOAD_") and each.argval == callee)
    mentions = (node for node in nodes if callee in (name_in(node), getattr(node, "value", None)))
    if len(list(loads)) != len(list(mentions)):
        # The file has been edited since it was imported.
        return None
    calls = [node for node in nodes if isinstance(node, ast.Call) and callee in map(name_in, ast.walk(node.func))]
    here = [call for call in calls if call.lineno <= line <= (call.end_lineno or 0)]
    if len(here) != 1 or _is_in_loop(here[0]):
        return None
    return repr([None if call in here else ast.unparse(call) for call in calls])


def _is_in_loop(node: ast.AST | None) -> bool:
    return node is not None and (isinstance(node, _LOOPS) or _is_in_loop(parent_of(node)))
