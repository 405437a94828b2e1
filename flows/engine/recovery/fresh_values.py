"""Whether the code around a wait depends on a value that would be different if that code were entered again.

`end = time.time() + 300` before a loop of sleeps is one: each replay would put the end off. Nothing records such a
value, so the source is read instead. A wrong guess only keeps a job in memory.
"""

from __future__ import annotations

import ast
import linecache
import sys
import traceback
from functools import lru_cache
from types import CodeType

from crewledger.flows.engine.contact.reach import DIFFERS_ON_REPLAY
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.engine.users_code import is_users_module, parse
from crewledger.flows.model.waits import WaitKind

#: The further names are too common to hold every step that mentions one, so here their values are followed.
_FRESH = DIFFERS_ON_REPLAY | {"time", "monotonic", "monotonic_ns", "perf_counter", "uuid1", "uuid4", "mkdtemp"}
_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.NamedExpr)


def hold_if_replay_would_differ(scope: Scope, kind: WaitKind) -> None:
    """Call this from a wait. It reads the user's functions that are on the stack."""
    journal = scope.run.journal
    with scope.run.lock:
        may_poll = kind == "timer" and all(each.kind != "read" for each in journal.children[scope.key].values())
    # A tool that is killed while it is held needs a review. That is a fair price only for a loop that might never end.
    only_in_loops = any(outer.kind == "effect" for outer in scope.lineage())
    for frame, line in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if is_users_module(str(frame.f_globals.get("__name__")), code.co_filename) and (
            name := _fresh_call(code.co_filename, code, line, kind, may_poll, only_in_loops)
        ):
            why = f"{code.co_name!r} uses {name}(), which may come out differently on replay"
            journal.unmatchable.setdefault(scope.key, why)


@lru_cache(maxsize=1024)
def _fresh_call(
    file: str, code: CodeType, line: int, kind: WaitKind, may_poll: bool, only_in_loops: bool
) -> str | None:
    """With `may_poll`, any call in the wait's loop counts, since it may read the outside world unrecorded."""
    try:
        module = parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return None
    around = [node for node in ast.walk(module) if isinstance(node, ast.stmt) and line in _lines(node)]
    functions = [node for node in around if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    if not functions or functions[-1].name != code.co_name:
        return None
    inside = around[around.index(functions[-1]) + 1 :]
    loop = next((_lines(node) for node in inside if isinstance(node, ast.While | ast.For | ast.AsyncFor)), range(0))
    if not inside or (only_in_loops and not loop):
        return None
    # A sleep keeps its first due time, whatever its arguments are on replay.
    arguments = () if kind == "timer" else (inside[-1],)
    return _depends_on(functions[-1], _lines(inside[-1]), arguments, loop, loop if may_poll else range(0))


def _depends_on(
    function: ast.stmt, wait: range, arguments: tuple[ast.stmt, ...], loop: range, polled: range
) -> str | None:
    """A fresh call before the wait, whose value decides a branch, is stored in an object, or is used afterwards."""
    fresh: dict[str, str] = {}

    def source(value: ast.AST | None) -> str | None:
        for node in ast.walk(value) if value else ():
            if isinstance(node, ast.Name) and node.id in fresh:
                return fresh[node.id]
            if isinstance(node, ast.Call):
                name: str | None = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
                if name in _FRESH or (name and node.lineno in polled):
                    return name
        return None

    nodes = sorted((n for n in ast.walk(function) if isinstance(n, ast.stmt | ast.expr)), key=lambda n: n.lineno)
    before = [node for node in nodes if node.lineno < max(wait.start, loop.stop)]
    for node in before:
        if isinstance(node, _ASSIGNMENTS) and node.lineno not in wait and (name := source(node.value)):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for target in (part for each in targets for part in ast.walk(each)):
                if not isinstance(target, ast.Name | ast.Tuple | ast.expr_context):
                    return name
                if isinstance(target, ast.Name):
                    fresh[target.id] = name
    tests = (node.test for node in before if isinstance(node, ast.If | ast.While))
    later = (node for node in nodes if isinstance(node, ast.Name) and node.lineno >= wait.stop)
    return next(filter(None, map(source, (*tests, *arguments, *later))), None)


def _lines(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
