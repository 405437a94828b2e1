"""What replay must know of the standard library's concurrency: a job's threads, and the timeouts that run out in it."""

from __future__ import annotations

import asyncio
import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

from crewledger.flows.engine.calls.recorded import slug
from crewledger.flows.engine.scopes.order.activity import is_timeout_callback
from crewledger.flows.engine.scopes.scope import Scope, current_scope

_STANDARD = ("threading", "queue", "concurrent.", "asyncio.", "multiprocessing.", __name__)
_OURS = ("crewledger.", "crewai.")
#: Marks a thread that has handed work to another. Only such a thread's timeouts can abandon a call.
_DELEGATES = "crewledger_delegates"


def install() -> None:
    _patch(threading.Thread, "start", _start)
    _patch(ThreadPoolExecutor, "submit", _submit)
    _patch(threading.Thread, "join", _join)
    _patch(threading.Condition, "wait", _wait)
    _patch(asyncio.BaseEventLoop, "call_at", _call_at)


def _patch(owner: type, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        scope = current_scope.get()
        return replacement(scope, original, *args, **kwargs) if scope else original(*args, **kwargs)

    setattr(owner, name, method)


def _start(scope: Scope, original: Callable[..., Any], thread: threading.Thread) -> Any:
    if not thread.name.startswith("crewledger"):
        scope.turns.pauses.activity.adopt(thread)
        vars(threading.current_thread())[_DELEGATES] = scope.turns.pauses.activity
    return original(thread)


def _submit(scope: Scope, original: Callable[..., Any], pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    activity = scope.turns.pauses.activity

    def work(*args: Any, **kwargs: Any) -> Any:
        activity.adopt(threading.current_thread())
        activity.count_queued(pool, -1)
        return function(*args, **kwargs)

    vars(threading.current_thread())[_DELEGATES] = scope.turns.pauses.activity
    activity.count_queued(pool, 1)
    return original(pool, work, *args, **kwargs)


def _join(scope: Scope, original: Callable[..., Any], thread: threading.Thread, timeout: float | None = None) -> None:
    _timed(scope, timeout, lambda: original(thread, timeout) or not thread.is_alive())


def _wait(scope: Scope, original: Callable[..., Any], condition: Any, timeout: float | None = None) -> bool:
    return _timed(scope, timeout, lambda: original(condition, timeout))


def _timed(scope: Scope, timeout: float | None, wait: Callable[[], bool]) -> bool:
    """`wait` returns False if its time ran out."""
    turns = scope.turns
    delegates = timeout is not None and vars(threading.current_thread()).get(_DELEGATES) is turns.pauses.activity
    if not (delegates and (place := _place(scope))):
        return wait()
    number, expected = turns.begin_timed_wait(place)
    if expected:
        turns.pauses.activity.expected_timeouts.add((place, number))
    try:
        if not (in_time := wait()):
            turns.note_timeout(scope, place, number, expected)
        return in_time
    finally:
        turns.pauses.activity.expected_timeouts.discard((place, number))


def _call_at(
    scope: Scope, original: Callable[..., Any], loop: Any, when: float, callback: Any, *args: Any, **kwargs: Any
) -> Any:
    if not is_timeout_callback(callback) or not (place := _place(scope)):
        return original(loop, when, callback, *args, **kwargs)
    number, expected = scope.turns.begin_timed_wait(place)

    def _on_timeout(*args: Any) -> None:
        scope.turns.note_timeout(scope, place, number, expected)
        callback(*args)

    vars(_on_timeout)["expected"] = expected
    return original(loop, when, _on_timeout, *args, **kwargs)


def _place(scope: Scope) -> str | None:
    """The stem of a timeout's record: the scope, and where in the code it waits. None for our waits and CrewAI's."""
    frame: FrameType | None = sys._getframe(1)
    # A coroutine such as `wait_for` may be a task by itself, with only the event loop behind it.
    while frame and _module(frame).startswith(_STANDARD) and _module(frame) != "asyncio.events":
        frame = frame.f_back
    if scope.unrecorded or not scope.key or frame is None or _module(frame).startswith(_OURS):
        return None
    return f"{scope.key}/memo:timeout.{slug(frame.f_code.co_name)}.{frame.f_lineno - frame.f_code.co_firstlineno}"


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
