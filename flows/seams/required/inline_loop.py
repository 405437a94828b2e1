"""An event loop that runs a Flow's plain step on its own thread when nothing else is under way.

The action Flow always runs on one, so that the user's code runs on the thread that started the job.
"""

from __future__ import annotations

import asyncio
import inspect
import selectors
import sys
from collections import deque
from collections.abc import Callable, Coroutine, Sized
from concurrent.futures import Executor
from contextlib import closing
from typing import Any

# Long loops and nested crews pile up frames. Past this many, a step gets a thread for the sake of its empty stack.
_DEEPEST_STACK = 120


def run_flow(kickoff: Coroutine[Any, Any, Any]) -> Any:
    """`asyncio.run`, for a Flow none of whose plain steps can reach its event loop."""
    if sys.version_info >= (3, 11):
        with asyncio.Runner(loop_factory=InlineLoop) as runner:
            return runner.run(kickoff)
    with closing(InlineLoop()) as loop:
        try:
            return loop.run_until_complete(kickoff)
        finally:
            asyncio.runners._cancel_all_tasks(loop)  # type: ignore[attr-defined]
            loop.run_until_complete(loop.shutdown_asyncgens())
            loop.run_until_complete(loop.shutdown_default_executor())


def stack_is_deep() -> bool:
    try:
        sys._getframe(_DEEPEST_STACK)
    except ValueError:
        return False
    return True


class InlineLoop(asyncio.SelectorEventLoop):
    _ready: deque[asyncio.Handle]
    _scheduled: Sized
    _selector: selectors.BaseSelector
    #: The pair of sockets by which other threads wake the loop. Most of these loops never sleep, and never make it.
    _ssock = _csock = None

    def __init__(self) -> None:
        super().__init__()
        self._on_threads: set[asyncio.Future[Any]] = set()
        #: Whether the user's code is on this loop, as when a plain step returns a coroutine. It expects real threads.
        self._shared = False

    def has_other_work(self) -> bool:
        descriptors = len(self._selector.get_map()) - bool(self._ssock)
        return bool(self._ready or self._scheduled or self._on_threads or descriptors)

    def add_signal_handler(self, *args: Any) -> None:  # type: ignore[override]
        self._allow_waking()
        super().add_signal_handler(*args)

    def run_in_executor(self, executor: Executor | None, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        self._shared |= executor is not None
        if self._shared:
            return super().run_in_executor(executor, func, *args)
        if self.has_other_work() or stack_is_deep():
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

    def _run_once(self) -> None:
        if self._ready and not (self._scheduled or self._selector.get_map()):
            # No timer and no descriptor can be due, so the kernel need not be asked.
            for _ in range(len(self._ready)):
                if not (handle := self._ready.popleft()).cancelled():
                    handle._run()
            return
        # The base class looks at `_ready` again, and so finds what a thread added before there was a way to wake it.
        if not self._ready:
            self._allow_waking()
        super()._run_once()  # type: ignore[misc]

    def _allow_waking(self) -> None:
        if not self._ssock:
            super()._make_self_pipe()  # type: ignore[misc]

    def _make_self_pipe(self) -> None:
        pass

    def _close_self_pipe(self) -> None:
        if self._ssock:
            super()._close_self_pipe()

    def _call(self, func: Callable[..., Any], *args: Any) -> Any:
        if inspect.iscoroutine(result := func(*args)):
            self._shared = True
        return result
