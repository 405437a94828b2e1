"""Clients that send through native code or another thread, watched at the Python call that leads there."""

from __future__ import annotations

import functools
import queue
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any
from weakref import WeakKeyDictionary

import wrapt

from crewledger.flows.engine.contact import native
from crewledger.flows.engine.contact.facts import Contact
from crewledger.flows.engine.contact.noting import observe
from crewledger.flows.engine.scopes.scope import current_scope

#: The job that made each queue, and the key of the call that did.
_makers: WeakKeyDictionary[Any, tuple[str, str]] = WeakKeyDictionary()


def install() -> None:
    wrapt.register_post_import_hook(_watch_psycopg, "psycopg")
    wrapt.register_post_import_hook(_watch_grpc, "grpc._channel")
    wrapt.register_post_import_hook(_watch_async_grpc, "grpc.aio._call")
    wrapt.register_post_import_hook(_watch_sqlalchemy, "sqlalchemy.engine.base")
    _before(BaseProcess, "start", lambda _: observe(lambda: Contact("program", "start a process")))
    _before(queue.Queue, "__init__", _remember_maker)
    _before(queue.Queue, "put", lambda shared: observe(functools.partial(_hand_over, shared)))


def _before(owner: type, name: str, action: Callable[[Any], None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        action(self)
        return original(self, *args, **kwargs)

    setattr(owner, name, method)


def _watch_psycopg(psycopg: Any) -> None:
    """Even a SELECT may call a function that writes, so every exchange with the server counts."""

    def exchange(connection: Any) -> None:
        observe(lambda: Contact("database", f"use PostgreSQL at {connection.pgconn.host.decode(errors='replace')}"))

    _before(psycopg.Connection, "wait", exchange)
    _before(psycopg.AsyncConnection, "wait", exchange)


def _watch_sqlalchemy(base: Any) -> None:
    """SQLAlchemy imports its driver by name, so a search of the user's code would not find that."""

    def connect(engine: Any) -> None:
        if driver := native.behind(native.package_of(engine.dialect.dbapi)):
            observe(lambda: native.verdict(driver))

    _before(base.Engine, "raw_connection", connect)


def _watch_grpc(channel: Any) -> None:
    for name, kind in vars(channel).items():
        if name.endswith("MultiCallable"):
            for method in {"__call__", "with_call", "future"}.intersection(vars(kind)):
                _before(kind, method, _grpc_call)


def _watch_async_grpc(calls: Any) -> None:
    for name in ("UnaryUnaryCall", "UnaryStreamCall", "StreamUnaryCall", "StreamStreamCall"):
        _before(getattr(calls, name), "__init__", _grpc_call)


def _grpc_call(_: Any) -> None:
    observe(lambda: Contact("unknown", "a call through the native module grpc"))


def _remember_maker(made: Any) -> None:
    if (scope := current_scope.get()) and type(made).__hash__ is not None:
        _makers[made] = scope.run.job.id, scope.key


def _hand_over(shared: Any) -> Contact | None:
    """Putting work on a queue is contact if another thread may read it, even after the job has left memory."""
    scope = current_scope.get()
    # A LifoQueue is how connection pools keep what is idle.
    if scope is None or isinstance(shared, queue.LifoQueue):
        return None
    job, call = _makers.get(shared, ("", "")) if type(shared).__hash__ is not None else ("", "")
    if job == scope.run.job.id and (call == scope.key or not scope.run.work.handed_over):
        return None
    return Contact("thread", "put work on the queue of a background thread")
