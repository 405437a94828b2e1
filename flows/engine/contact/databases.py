"""Statements that are about to change a SQLite database.

The user's connections are made from a subclass. SQLite's own trace callback would not do: it takes the interpreter's
lock while it holds the connection's, which can deadlock two threads that share a connection.

Every import of `crewledger.flows` installs this, so it imports nothing of the engine. `files` listens to it.
"""

from __future__ import annotations

import functools
import os
import re
import sqlite3
import sys
import threading
from collections.abc import Callable
from typing import Any

from crewledger.flows.engine.contact import callers

_NOISE = re.compile(r"--[^\n]*|/\*.*?\*/|'[^']*'|\"[^\"]*\"", re.DOTALL)
_READS = re.compile(
    r"\s*(select|values|with|explain|begin|commit|end|rollback|savepoint|release|$"
    r"|pragma\s+(\w+\s*;?\s*$|\w+_x?(info|list)\b|foreign_keys|busy_timeout|journal_mode|synchronous|cache_size))",
    re.IGNORECASE,
)
_WRITES = re.compile(r"\b(insert|update|delete|replace\s+into)\b", re.IGNORECASE)
_QUERY = re.compile(r"\s*(select|with)\b", re.IGNORECASE)
_ENSURES = re.compile(r"\s*(create\s+(\w+\s+){1,2}if\s+not\s+exists\b|$)", re.IGNORECASE)
_REACHES_A_FILE = re.compile(r"\b(attach|vacuum)\b", re.IGNORECASE)

_connect = sqlite3.connect
_thread = threading.local()

#: Told before a statement reads or changes a file. A connection that cannot be watched is given as None.
listeners: list[Callable[[Connection | None, bool], None]] = []


def install() -> None:
    sqlite3.connect = sqlite3.dbapi2.connect = connect  # type: ignore[assignment]


def unwatched(database: Any) -> str | None:
    """The name of a database that is being connected to, unless that is through `connect` below."""
    return None if getattr(_thread, "connecting", False) else _name(database) or "SQLite"


@functools.wraps(_connect)
def connect(database: Any, *args: Any, **kwargs: Any) -> sqlite3.Connection:
    frame = sys._getframe(1)
    ours = callers.role_of(str(frame.f_globals.get("__name__")), frame.f_code.co_filename).endswith("housekeeping")
    if ours or "factory" in kwargs or len(args) > 4:
        return _connect(database, *args, **kwargs)  # type: ignore[no-any-return]
    _thread.connecting = True
    try:
        connection: Connection = _connect(database, *args, factory=Connection, **kwargs)
    finally:
        _thread.connecting = False
    connection.file, connection.path = _name(database), _path(database)
    return connection


class Cursor(sqlite3.Cursor):
    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        _before(self.connection, sql)
        return super().execute(sql, parameters)

    def executemany(self, sql: str, parameters: Any, /) -> Any:
        _before(self.connection, sql)
        return super().executemany(sql, parameters)

    def executescript(self, script: str, /) -> Any:
        _before(self.connection, script)
        return super().executescript(script)


class Connection(sqlite3.Connection):
    #: None while the database is all in memory.
    file: str | None = None
    path = ""
    #: Whether a change may be waiting for its commit.
    changed = False
    #: Whether that change is more than making sure that a table or an index exists.
    changed_data = False
    #: How many statements may have changed it.
    writes = 0

    def cursor(self, factory: Any = Cursor) -> Any:
        return super().cursor(_watched_cursor(factory) if isinstance(factory, type) else factory)

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return self.cursor().execute(sql, parameters)

    def executemany(self, sql: str, parameters: Any, /) -> Any:
        return self.cursor().executemany(sql, parameters)

    def executescript(self, script: str, /) -> Any:
        return self.cursor().executescript(script)

    def commit(self) -> None:
        _before(self, "COMMIT")
        super().commit()

    def __exit__(self, kind: Any, *error: Any) -> Any:
        if kind is None:
            _before(self, "COMMIT")
        return super().__exit__(kind, *error)

    def backup(self, target: sqlite3.Connection, **options: Any) -> None:
        _before(target, "REPLACE")
        super().backup(target, **options)

    def blobopen(self, *args: Any, **options: Any) -> Any:
        _before(self, "SELECT" if options.get("readonly") else "UPDATE")
        return super().blobopen(*args, **options)  # type: ignore[misc]  # New in Python 3.11.


@functools.cache
def _watched_cursor(kind: type) -> type:
    if kind is sqlite3.Cursor or issubclass(kind, Cursor):
        return Cursor if kind is sqlite3.Cursor else kind
    return type(kind.__name__, (kind, Cursor), {})


def _before(connection: Any, sql: Any) -> None:
    if not isinstance(sql, str) or not isinstance(connection, Connection):
        _tell(None, changes=True)
        return
    writes, commits, attaches = _read(sql)
    if attaches:
        connection.file = connection.file or "an attached database"
    pending = connection.changed and connection.in_transaction
    connection.changed = writes or pending
    connection.changed_data = (writes and not _only_ensures(sql)) or (pending and connection.changed_data)
    connection.writes += writes
    if connection.file and (writes or (commits and pending)):
        _tell(connection, changes=True)
    elif connection.file and _QUERY.match(sql):
        _tell(connection, changes=False)


def _tell(connection: Connection | None, *, changes: bool) -> None:
    for listener in listeners:
        listener(connection, changes)


@functools.lru_cache(maxsize=256)
def _read(sql: str) -> tuple[bool, bool, bool]:
    """Whether these statements may change a database, may commit an earlier change, and name another file."""
    bare = _NOISE.sub(" ", sql)
    writes = bool(_WRITES.search(bare)) or not all(map(_READS.match, bare.split(";")))
    return writes, bool(re.search(r"\b(commit|end|release)\b", bare, re.IGNORECASE)), bool(_REACHES_A_FILE.search(bare))


@functools.lru_cache(maxsize=256)
def _only_ensures(sql: str) -> bool:
    return all(map(_ENSURES.match, _NOISE.sub(" ", sql).split(";")))


def _path(database: Any) -> str:
    path = os.fsdecode(database)
    return os.path.abspath(path[5:].partition("?")[0] if path.startswith("file:") else path)


def _name(database: Any) -> str | None:
    path = os.fsdecode(database)
    in_memory = path in ("", ":memory:") or (path.startswith("file:") and re.search(":memory:|mode=memory", path))
    return None if in_memory else os.path.basename(path.partition("?")[0])
