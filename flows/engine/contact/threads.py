"""A thread belongs to the job that starts it or hands it work. A forked child belongs to none.

Only the job's scope is passed on. The user's own context variables stay behind, as they do in plain Python.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from types import FrameType
from typing import Any

from crewledger.flows.engine.contact import callers, left_running
from crewledger.flows.engine.scopes.control import TAKEN
from crewledger.flows.engine.scopes.run import live_runs, parents_runs
from crewledger.flows.engine.scopes.scope import Scope, current_scope
from crewledger.flows.engine.users_code import is_users_module
from crewledger.flows.model.policy import DEFAULT_POLICY
from crewledger.flows.store.records import USER_CODE
from crewledger.receipts.support.errors import Fenced

_POOLS = ("concurrent.futures.", "multiprocessing.")


def install() -> None:
    start = threading.Thread.start

    @functools.wraps(start)
    def start_in_job(thread: threading.Thread) -> None:
        _adopt(thread, sys._getframe(1))
        start(thread)

    threading.Thread.start = start_in_job  # type: ignore[method-assign, assignment]
    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @functools.wraps(submit)
    def submit_in_job(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if not (scope := _users_scope()):
            return submit(pool, function, *args, **kwargs)
        work = _Work(scope, function)
        work.expect()
        try:
            future = submit(pool, work, *args, **kwargs)
        except BaseException:
            work.drop()
            raise
        add_done_callback(future, work.drop)
        contextvars.Context().run(left_running.track, scope, future)
        return future

    add_done_callback = Future.add_done_callback
    ThreadPoolExecutor.submit = submit_in_job  # type: ignore[method-assign, assignment]
    _pass_scope(Future, "add_done_callback")
    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        _pass_scope(ThreadPool, name)
    _track_tasks()
    os.register_at_fork(after_in_child=_leave_jobs)


def scope_in_force() -> Scope | None:
    """A thread that outlives its job belongs to none, unless that would free it from a stop or from a policy."""
    scope = current_scope.get()
    if (
        scope
        and scope.run.ran_to_end
        and scope.run.limits.policy == DEFAULT_POLICY
        and scope in scope.run.work.handed_over
    ):
        current_scope.set(None)
        return None
    return scope


def _track_tasks() -> None:
    create_task: Callable[..., asyncio.Task[Any]] = asyncio.BaseEventLoop.create_task

    @functools.wraps(create_task)
    def create_in_job(loop: asyncio.BaseEventLoop, /, *args: Any, **kwargs: Any) -> asyncio.Task[Any]:
        task = create_task(loop, *args, **kwargs)
        if (scope := current_scope.get()) and scope.kind in USER_CODE and _is_started_by_user(sys._getframe(1)):
            left_running.track(scope, task)
        return task

    asyncio.BaseEventLoop.create_task = create_in_job  # type: ignore[method-assign, assignment]


def _is_started_by_user(frame: FrameType) -> bool:
    """A library's own monitors and keep-alives do none of the job's work."""
    while frame.f_back and frame.f_globals.get("__name__") == "asyncio.tasks":
        frame = frame.f_back
    return is_users_module(str(frame.f_globals.get("__name__")), frame.f_code.co_filename)


def _adopt(thread: Any, frame: FrameType) -> None:
    starter = str(frame.f_globals.get("__name__"))
    if starter.startswith(_POOLS):
        # A pool's worker may serve many jobs, and gets a scope with each piece of work.
        thread.crewledger_plain = starter.startswith("multiprocessing.")
        return
    thread.crewledger_plain = current_scope.get() is not None
    if scope := _users_scope():
        run = _Work(scope, thread.run)
        run.expect()
        ended: Future[None] = Future()
        if not thread.daemon or _is_started_by_user(frame):
            contextvars.Context().run(left_running.track, scope, ended)

        def run_once() -> None:
            try:
                run()
            finally:
                del thread.run
                ended.set_result(None)

        thread.run = run_once
    else:
        thread.crewledger_housekeeping = callers.caller() == "housekeeping"


def _pass_scope(owner: type, name: str) -> None:
    original = getattr(owner, name)
    parameters = list(inspect.signature(original).parameters)[1:]
    places = [(at, each) for at, each in enumerate(parameters) if each in ("fn", "func", "callback", "error_callback")]

    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (scope := _users_scope()):
            return original(self, *args, **kwargs)
        given = list(args)
        for at, parameter in places:
            if at < len(given) and given[at]:
                given[at] = _Work(scope, given[at])
            elif kwargs.get(parameter):
                kwargs[parameter] = _Work(scope, kwargs[parameter])
        return original(self, *given, **kwargs)

    setattr(owner, name, method)


def _users_scope() -> Scope | None:
    """CrewAI and crewledger pass on the context themselves, to those of their threads that work for the job."""
    if (scope := current_scope.get()) is None or scope.run not in live_runs:
        return None
    who = callers.caller()
    return scope if who == "user" or (who == "library" and scope.kind in (*USER_CODE, "model", "memo")) else None


class _Work:
    """A function that runs in a job's scope on whichever thread calls it."""

    def __init__(self, scope: Scope, function: Callable[..., Any]) -> None:
        self._scope, self._function = scope, function
        self._expected = False

    def expect(self) -> None:
        """Count it as the job's work from now on, though it has yet to get a thread."""
        self._expected = True
        self._scope.run.work.handed_over.append(self._scope)

    def drop(self, *_: Any) -> None:
        if self._expected:
            self._expected = False
            self._scope.run.work.handed_over.remove(self._scope)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run, ident = self._scope.run, threading.get_ident()
        joins = ident not in run.work.pool_threads and not getattr(
            threading.current_thread(), "crewledger_plain", False
        )
        if joins:
            run.work.pool_threads[ident] = self._scope
        run.work.handed_over.append(self._scope)
        self.drop()
        try:
            with self._scope.current():
                return self._function(*args, **kwargs)
        finally:
            run.work.handed_over.remove(self._scope)
            if joins:
                del run.work.pool_threads[ident]


def _leave_jobs() -> None:
    """Takes no lock, since a thread that held one has not come along."""
    current_scope.set(None)
    for run in live_runs:
        run.control.halt, run.recorder.lost = TAKEN, Fenced("this process is a forked child of the job's own")
    parents_runs.update(live_runs)
    live_runs.clear()
