"""A Flow hands each plain step to a thread, and waits. In a run, a step that runs alone stays on the Flow's thread.

An agent's loop is a Flow too, so one model call would otherwise cost some thirty hand-offs.
"""

from __future__ import annotations

import asyncio
import inspect
import selectors
import sys
from collections.abc import Callable, Coroutine, Sized
from concurrent.futures import Executor
from contextlib import closing
from functools import lru_cache
from typing import Any

from crewai.flow.runtime import Flow

from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import instead, require_private

# Long loops and nested crews pile up frames. Past this many, a step gets a thread for the sake of its empty stack.
_DEEPEST_STACK = 120


def install() -> None:
    require_private(Flow, "_definition")
    with closing(_Loop()) as loop:
        loop.has_other_work()
    instead(Flow, "kickoff", _kickoff)
    instead(Flow, "_execute_start_method", _start_again)


def run_flow(kickoff: Coroutine[Any, Any, Any]) -> Any:
    """`asyncio.run`, for a Flow none of whose plain steps can reach its event loop."""
    if sys.version_info >= (3, 11):
        with asyncio.Runner(loop_factory=_Loop) as runner:
            return runner.run(kickoff)
    with closing(_Loop()) as loop:
        try:
            return loop.run_until_complete(kickoff)
        finally:
            asyncio.runners._cancel_all_tasks(loop)  # type: ignore[attr-defined]
            loop.run_until_complete(loop.shutdown_asyncgens())
            loop.run_until_complete(loop.shutdown_default_executor())


def _kickoff(_: Scope, original: Callable[..., Any], flow: Any, /, *args: Any, **kwargs: Any) -> Any:
    plain_call = len(args) <= 2 and kwargs.keys() <= {"inputs", "input_files"} and not flow.stream
    if plain_call and asyncio._get_running_loop() is None and (flow.is_crewai_internal or _only_plain_steps(flow)):
        return run_flow(flow.kickoff_async(*args, **kwargs))
    return original(flow, *args, **kwargs)


def _start_again(_: Scope, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A loop through `@start("again")` recurses, and our own frames would end it sooner. A task has an empty stack."""
    turn = original(*args, **kwargs)
    return asyncio.ensure_future(turn) if _stack_is_deep() else turn


def _only_plain_steps(flow: Any) -> bool:
    """An async step could leave work on the loop for a plain step to wait on."""
    kind: Any = type(flow)
    return _class_is_plain(kind, tuple(flow._definition.methods))


@lru_cache(maxsize=256)
def _class_is_plain(kind: Any, steps: tuple[str, ...]) -> bool:
    def is_async(method: Any) -> bool:
        return inspect.iscoroutinefunction(inspect.unwrap(method, stop=inspect.iscoroutinefunction))

    own_kickoff = inspect.unwrap(kind.kickoff_async) is not inspect.unwrap(Flow.kickoff_async)
    return not own_kickoff and all(hasattr(kind, name) and not is_async(getattr(kind, name)) for name in steps)


def _stack_is_deep() -> bool:
    try:
        sys._getframe(_DEEPEST_STACK)
    except ValueError:
        return False
    return True


class _Loop(asyncio.SelectorEventLoop):
    _ready: Sized
    _scheduled: Sized
    _selector: selectors.BaseSelector

    def __init__(self) -> None:
        super().__init__()
        self._on_threads: set[asyncio.Future[Any]] = set()
        #: Whether the user's code is on this loop, as when a plain step returns a coroutine. It expects real threads.
        self._shared = False

    def has_other_work(self) -> bool:
        # One descriptor is the loop's own, which only wakes it.
        return bool(self._ready or self._scheduled or self._on_threads) or len(self._selector.get_map()) > 1

    def run_in_executor(self, executor: Executor | None, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        self._shared |= executor is not None
        if self._shared:
            return super().run_in_executor(executor, func, *args)
        if self.has_other_work() or _stack_is_deep():
            self._on_threads.add(future := super().run_in_executor(None, self._call, func, *args))
            future.add_done_callback(self._on_threads.discard)
            return future
        future = self.create_future()
        # As on any other thread, the step finds no loop running, and may run one of its own.
        asyncio._set_running_loop(None)
        try:
            future.set_result(self._call(func, *args))
        except StopIteration as stop:
            future.set_exception(RuntimeError(f"a step raised {stop!r}"))
        except BaseException as error:
            future.set_exception(error)
        finally:
            asyncio._set_running_loop(self)
        return future

    def _call(self, func: Callable[..., Any], *args: Any) -> Any:
        if inspect.iscoroutine(result := func(*args)):
            self._shared = True
        return result
