"""A Flow hands each plain step to a thread, and waits. In a run, a step that runs alone stays on the Flow's thread.

An agent's loop is a Flow too, so one model call would otherwise cost some thirty hand-offs.
"""

from __future__ import annotations

import asyncio
import inspect
import selectors
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from functools import lru_cache, partial
from typing import Any

from crewai.flow.runtime import Flow

from crewledger.flows.replay.scope import Scope
from crewledger.flows.seams.patching import instead, require_private


def install() -> None:
    require_private(Flow, "_definition")
    instead(Flow, "kickoff", _kickoff)


def run_flow(kickoff: Coroutine[Any, Any, Any]) -> Any:
    """`asyncio.run`, for a Flow none of whose plain steps can reach its event loop."""
    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(kickoff)


def _kickoff(_: Scope, original: Callable[..., Any], flow: Any, /, *args: Any, **kwargs: Any) -> Any:
    plain_call = len(args) <= 2 and kwargs.keys() <= {"inputs", "input_files"} and not flow.stream
    if plain_call and asyncio._get_running_loop() is None and (flow.is_crewai_internal or _only_plain_steps(flow)):
        return run_flow(flow.kickoff_async(*args, **kwargs))
    return original(flow, *args, **kwargs)


def _only_plain_steps(flow: Any) -> bool:
    """An async step could leave work on the loop for a plain step to wait on."""
    return _class_is_plain(type(flow), tuple(flow._definition.methods))


@lru_cache(maxsize=256)
def _class_is_plain(kind: type, steps: tuple[str, ...]) -> bool:
    def is_async(method: Any) -> bool:
        return inspect.iscoroutinefunction(inspect.unwrap(method, stop=inspect.iscoroutinefunction))

    own_kickoff = inspect.unwrap(kind.kickoff_async) is not inspect.unwrap(Flow.kickoff_async)  # type: ignore[attr-defined]
    return not own_kickoff and all(hasattr(kind, name) and not is_async(getattr(kind, name)) for name in steps)


class _Selector(selectors.DefaultSelector):
    """Its `select` is where the loop has run all that it can, and says how long it would sleep."""

    def __init__(self, loop: _Loop) -> None:
        super().__init__()
        self._loop = loop

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        # The one descriptor is the loop's own, which only wakes it.
        no_io = len(self.get_map()) == 1
        if no_io and timeout == 0:
            return []
        if self._loop.start_held(idle=no_io and timeout is None):
            return []
        return super().select(timeout)


class _Loop(asyncio.SelectorEventLoop):
    """Holds work for a thread until the loop would sleep, when it is known whether anything could run beside it."""

    def __init__(self) -> None:
        self._held: list[tuple[asyncio.Future[Any], Callable[[], Any]]] = []
        self._uses_threads = False
        super().__init__(_Selector(self))

    def run_in_executor(self, executor: Executor | None, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        if executor or self._uses_threads:
            self.start_held(idle=False)
            self._uses_threads = True
            return super().run_in_executor(executor, func, *args)
        future = self.create_future()
        self._held.append((future, partial(func, *args)))
        return future

    def start_held(self, *, idle: bool) -> bool:
        held, self._held = [(future, call) for future, call in self._held if not future.cancelled()], []
        if idle and len(held) == 1:
            self._run_here(*held[0])
        else:
            for future, call in held:
                self._uses_threads = True
                super().run_in_executor(None, call).add_done_callback(partial(_pass_on, future))
        return bool(held)

    def _run_here(self, future: asyncio.Future[Any], call: Callable[[], Any]) -> None:
        # As on any other thread, the step finds no loop running, and may run one of its own.
        asyncio._set_running_loop(None)
        try:
            future.set_result(call())
        except StopIteration as stop:
            future.set_exception(RuntimeError(f"a step raised {stop!r}"))
        except BaseException as error:
            future.set_exception(error)
        finally:
            asyncio._set_running_loop(self)


def _pass_on(future: asyncio.Future[Any], work: asyncio.Future[Any]) -> None:
    if work.cancelled():
        future.cancel()
    elif (error := work.exception()) and not future.done():
        future.set_exception(error)
    elif not future.done():
        future.set_result(work.result())
