"""Async forms of blocking methods. The logic stays in the one method, which runs on a thread of its own."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_cancelled: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("crewledger_cancelled")


def in_thread(work: Callable[[], Result]) -> Future[Result]:
    """Run `work` on a new thread. A pool would fill up with jobs that last for hours."""
    ended: Future[Result] = Future()
    ended.set_running_or_notify_cancel()

    def run() -> None:
        try:
            ended.set_result(work())
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="crewledger", daemon=True).start()
    return ended


def raise_if_cancelled() -> None:
    """Raise in the thread of an async method whose task has been cancelled, as Ctrl-C would in the blocking one."""
    if (cancelled := _cancelled.get(None)) and cancelled.is_set():
        raise asyncio.CancelledError


def sleep(seconds: float) -> None:
    """As `time.sleep`, but in the thread of an async method it ends as soon as the task is cancelled."""
    _cancelled.get(threading.Event()).wait(max(seconds, 0))
    raise_if_cancelled()


def async_method(method: Callable[Parameters, Result]) -> Callable[Parameters, Coroutine[Any, Any, Result]]:
    @functools.wraps(method)
    async def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        cancelled = threading.Event()

        def work() -> Result:
            _cancelled.set(cancelled)
            return method(*args, **kwargs)

        ended = asyncio.wrap_future(in_thread(work))
        try:
            return await asyncio.shield(ended)
        except asyncio.CancelledError:
            cancelled.set()
            await asyncio.gather(ended, return_exceptions=True)
            raise

    call.__name__, call.__qualname__ = f"{method.__name__}_async", f"{method.__qualname__}_async"
    return call
