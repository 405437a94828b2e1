"""Logic written once, for sync and async callers.

A procedure is a generator. It yields what must be waited for and is sent the result, or thrown the error:
a number of seconds to pause, a `Future` to wait for, a `Blocking` call of our own, or any other callable, which is
the caller's code. A coroutine that such a callable returns is run to its end.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import time
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Blocking:
    """A short call that an event loop must not wait for, and that is never left half done."""

    call: Callable[[], Any]


Procedure: TypeAlias = Generator[float | Future[Any] | Blocking | Callable[[], Any], Any, T]


def blocking(call: Callable[[], T]) -> Procedure[T]:
    result: T = yield Blocking(call)
    return result


def drive(procedure: Procedure[T], *, finish_coroutines: bool = True) -> T:
    advance: Callable[[Any], Any] = procedure.send
    reply: Any = None
    while True:
        try:
            request = advance(reply)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        try:
            if isinstance(request, float):
                time.sleep(request)
                reply = None
            elif isinstance(request, Future):
                reply = request.result()
            else:
                reply = request.call() if isinstance(request, Blocking) else request()
                if finish_coroutines and inspect.iscoroutine(reply):
                    reply = _run_to_end(reply)
            advance = procedure.send
        except BaseException as error:
            advance, reply = procedure.throw, error


async def drive_async(procedure: Procedure[T]) -> T:
    advance: Callable[[Any], Any] = procedure.send
    reply: Any = None
    cancelled: asyncio.CancelledError | None = None
    while True:
        try:
            request = advance(reply)
        except StopIteration as end:
            if cancelled:
                raise cancelled from None
            return end.value  # type: ignore[no-any-return]
        try:
            if isinstance(request, Blocking):
                work = asyncio.get_running_loop().run_in_executor(None, contextvars.copy_context().run, request.call)
                while not work.done():
                    try:
                        await asyncio.wait([work])
                    except asyncio.CancelledError as error:
                        cancelled = error
                reply = work.result()
            elif cancelled:
                raise cancelled
            elif isinstance(request, float):
                reply = None
                await asyncio.sleep(request)
            elif isinstance(request, Future):
                reply = await _result_of(request)
            else:
                reply = request()
                if inspect.iscoroutine(reply):
                    reply = await reply
            advance = procedure.send
        except BaseException as error:
            advance, reply = procedure.throw, error


def keep_loop_busy() -> None:
    """The callback of a timer that shows, to code that looks at an event loop, that a task on it is waiting."""


async def _result_of(future: Future[T]) -> T:
    timer = asyncio.get_running_loop().call_later(86_400, keep_loop_busy)
    try:
        return await asyncio.wrap_future(future)
    finally:
        timer.cancel()


def _run_to_end(awaitable: Awaitable[T]) -> T:
    async def wait() -> T:
        return await awaitable

    # A thread of its own, because this one may be running an event loop.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, lambda: asyncio.run(wait())).result()
