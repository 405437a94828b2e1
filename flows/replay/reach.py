"""What a call could have changed without asking its Flow for the state: all that its arguments and closure lead to."""

from __future__ import annotations

import asyncio
import gc
from contextvars import Context
from threading import Thread
from types import FrameType, FunctionType, ModuleType
from typing import Any

_MOST_OBJECTS = 50_000
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
# These lead to all the other work in the process.
_MACHINERY = (type, ModuleType, FrameType, Thread, Context, asyncio.AbstractEventLoop, asyncio.Future)


def within_reach(roots: list[Any], barrier: object) -> set[int] | None:
    """The identities of those objects, not counting what lies behind `barrier`. None if they are too many to tell."""
    seen = {id(barrier)}
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        kind = type(value)
        if kind in _SCALARS or id(value) in seen or issubclass(kind, _MACHINERY) or _is_replays(kind):
            continue
        seen.add(id(value))
        if len(seen) > _MOST_OBJECTS:
            return None
        waiting += _held_by(value) if kind is FunctionType else gc.get_referents(value)
    return seen


def _is_replays(kind: type) -> bool:
    return str(kind.__module__).startswith(f"{__package__}.")


def _held_by(function: FunctionType) -> list[Any]:
    """Of its module, only the variables that it names."""
    named = map(function.__globals__.get, function.__code__.co_names) if _may_be_the_users(function) else ()
    return [function.__closure__, function.__defaults__, function.__kwdefaults__, *named]


def _may_be_the_users(function: FunctionType) -> bool:
    return "-packages" not in function.__code__.co_filename and not str(function.__module__).startswith("crewledger.")
