"""Objects of libraries: which are made again by whoever needs them, and how to tell that another has changed."""

from __future__ import annotations

import asyncio
import gc
import io
import random
import re
import sqlite3
import sys
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from types import GeneratorType
from typing import Any

from crewledger.flows.engine.memory.shapes import Attributes, Members, Shape, own_dict, same_members
from crewledger.receipts import codec

#: Packages and modules whose objects hold no data of a job: locks, loggers, tracers, templates and the like.
_HELPERS = (
    *("logging", "loguru", "structlog", "rich", "tqdm", "opentelemetry", "prometheus_client", "sentry_sdk"),
    *("threading", "_thread", "concurrent", "multiprocessing", "asyncio", "_asyncio", "_contextvars", "weakref"),
    *("typing", "typing_extensions", "pydantic_core", "pydantic", "jinja2", "re", "regex", "tiktoken", "tokenizers"),
    *("tenacity", "unittest.mock", "_pytest", "_abc", "inspect", "zoneinfo", "pytz", "dateutil"),
)
#: Those whose objects are connections, or clients that open them.
_CLIENTS = (
    *("socket", "_socket", "ssl", "_ssl", "http.client", "urllib.request", "smtplib", "imaplib", "ftplib"),
    *("requests.sessions", "requests.adapters", "urllib3", "httpx", "httpcore", "aiohttp.client", "grpc", "mcp"),
    *("openai", "anthropic", "boto3", "botocore", "redis", "pymongo", "chromadb", "psycopg_pool", "asyncpg"),
    *("sqlalchemy.engine.base", "sqlalchemy.pool", "sqlalchemy.ext.asyncio.engine"),
)
_SCALARS = (str, bytes, int, float, bool, type(None))


def _comes_from(kind: type, modules: tuple[str, ...]) -> bool:
    return f"{kind.__module__}.".startswith(tuple(f"{module}." for module in modules))


def is_helper(kind: type) -> bool:
    return _comes_from(kind, _HELPERS) and not kind.__name__.endswith(("Queue", "Dictionary"))


def is_client_class(kind: type) -> bool:
    named = kind.__name__.endswith(("Client", "Engine", "Pool")) or not kind.__name__.endswith(("Response", "Stream"))
    return (named and _comes_from(kind, _CLIENTS)) or kind.__name__.endswith("Client")


def holds_a_client(value: Any, depth: int = 2) -> bool:
    """Whether a library's object is a client of some service, as an SDK's object around an HTTP session is."""
    if is_client_class(type(value)):
        return True
    members = (own_dict(value) or {}).values() if depth and "Response" not in type(value).__name__ else ()
    return any(holds_a_client(member, depth - 1) for member in list(members) if type(member) not in _SCALARS)


class Sealed(Attributes):
    """An object that a library wrote in Python."""

    sealed = True


class Probed(Shape):
    """An object that is told apart from its earlier self by a summary. Its members are that summary alone."""

    kind = "whole"

    def __init__(self, probe: Callable[[Any], Any], restore: Callable[[Any, Any], object] | None = None) -> None:
        self._probe, self._restore = probe, restore
        self.sealed = restore is None

    def members(self, value: Any) -> Members:
        return [_Summary(self._probe(value))]

    def is_unchanged(self, value: Any, members: Members) -> bool:
        return bool(self._probe(value) == members[0].value)

    def content(self, value: Any) -> Any:
        """What is stored in order to restore it."""
        return value if codec.is_registered(type(value)) else self._probe(value)

    def put(self, value: Any, key: Any, member: Any) -> None:
        if self._restore:
            self._restore(value, member)


class _Summary:
    def __init__(self, value: Any) -> None:
        self.value = value


class Native(Shape):
    """An object written in C. It shows the objects that it refers to, and the plain values in its `__reduce__`."""

    kind, sealed = "whole", True

    def members(self, value: Any) -> Members:
        return [_Summary(_native_state(value)), *(each for each in gc.get_referents(value) if _is_data(each))]

    def is_unchanged(self, value: Any, members: Members) -> bool:
        now = self.members(value)
        return bool(now[0].value == members[0].value) and same_members(now[1:], members[1:])


def summary_of(members: Members) -> Any:
    return members[0].value


def _is_data(value: Any) -> bool:
    return not callable(value) and not (type(value) is dict and "__builtins__" in value)


def _native_state(value: Any) -> Any:
    """Raises if there is no telling."""
    kind = type(value)
    if kind is GeneratorType:
        return value.gi_frame and value.gi_frame.f_lasti
    if kind.__module__ == "itertools":
        return repr(value) if kind.__name__ == "repeat" else _position(value)
    if hasattr(kind, "hexdigest"):
        return value.hexdigest()
    try:
        return _position(value)
    except TypeError:
        if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
            return None
        raise


def _position(value: Any) -> list[Any]:
    def scalars(part: Any, depth: int) -> Iterator[Any]:
        if type(part) in _SCALARS or type(part) is range:
            yield part
        elif hasattr(type(part), "tobytes"):
            yield zlib.crc32(part.tobytes())
        elif depth and type(part) in (tuple, list, dict):
            yield len(part)
            for each in islice(part.values() if type(part) is dict else part, 1000):
                yield from scalars(each, depth - 1)

    return list(scalars(value.__reduce_ex__(4), 4))


def _file_position(file: Any) -> Any:
    if file.closed:
        return "closed"
    if file in (sys.stdout, sys.stderr, sys.stdin) or "a" in getattr(file, "mode", "a") or not file.seekable():
        return None
    if file.writable():
        # Asking for the position would flush it, and opening it again would empty it.
        raise OSError("a file that is open for writing cannot be looked into")
    return file.tell()


def _transaction(connection: Any) -> Any:
    """Uncommitted changes are gone with their connection, and so is a database in memory."""
    if not isinstance(connection, sqlite3.Connection):
        return connection.closed or connection.info.transaction_status == 0 or _transaction_id(connection)
    try:
        in_memory = getattr(connection, "file", "") is None
        return (connection.in_transaction or in_memory) and getattr(connection, "writes", 0) + connection.total_changes
    except sqlite3.ProgrammingError:
        return False


def _transaction_id(connection: Any) -> object:
    # Nothing says whether more has been done in an open transaction, so it never equals its earlier self.
    return object()


def _session_settings(session: Any) -> Any:
    """A session is made again, but a login that it has gained is not."""
    jar = getattr(session.cookies, "jar", session.cookies)
    settings = repr((session.params, getattr(session, "base_url", None), bool(session.auth)))
    return dict(session.headers), sorted(cookie.name for cookie in list(jar)), settings


def _array(array: Any) -> Any:
    if array.dtype.hasobject:
        return array.shape, repr(array.tolist())
    return array.shape, str(array.dtype), array.flags.writeable and zlib.crc32(array.ravel("K").view("u1"))


class _Table:
    """A copy of a DataFrame or a Series that compares as a whole."""

    def __init__(self, table: Any) -> None:
        self._table, self._names = (
            table,
            (table.name if table.ndim == 1 else None, table.index.names, repr(table.attrs)),
        )

    def __eq__(self, other: Any) -> bool:
        return bool(self._table.equals(other._table) and self._names == other._names)

    def __repr__(self) -> str:
        return str(self._table.to_json(orient="split", default_handler=str))


class _TableShape(Probed):
    def members(self, value: Any) -> Members:
        return [_Summary(_Table(value.copy()))]


def _refill(buffer: Any, content: tuple[Any, int]) -> None:
    buffer.seek(0)
    buffer.truncate()
    buffer.write(content[0])
    buffer.seek(content[1])


def _replace_table(table: Any, other: Any) -> None:
    type(table).__init__(table, other)
    table.attrs = other.attrs


def _advance(counter: Any, position: str) -> None:
    """An `itertools.count` can only be moved on, and shows where it is only in its `repr`."""
    start = int(re.findall(r"-?\d+", repr(counter))[0])
    stop, step = map(int, [*re.findall(r"-?\d+", position), 1][:2])
    deque(islice(counter, max(0, (stop - start) // step)), 0)


def _whole_number_position(counter: Any) -> str:
    if not re.fullmatch(r"count\(-?\d+(, -?[1-9]\d*)?\)", position := repr(counter)):
        raise TypeError("only a count of whole numbers can be moved on exactly")
    return position


def _take_attributes(value: Any, other: Any) -> None:
    vars(value).clear()
    vars(value).update(vars(other))


_BUFFER = Probed(lambda buffer: ("", 0) if buffer.closed else (buffer.getvalue(), buffer.tell()), _refill)
_EVENT = Probed(lambda event: event.is_set(), lambda event, is_set: event.set() if is_set else event.clear())
_EVENT.idempotent = True
_TABLE = _TableShape(_Table, _replace_table)
_TRANSACTION, _SESSION = Probed(_transaction), Probed(_session_settings)

#: These can be made anew and then given their content.
REBUILT: dict[type, Probed] = {
    io.StringIO: _BUFFER,
    io.BytesIO: _BUFFER,
    threading.Event: _EVENT,
    asyncio.Event: _EVENT,
    random.Random: Probed(random.Random.getstate, random.Random.setstate),
    bytearray: Probed(bytes, lambda array, content: array.__init__(content)),
}
#: By package and class name, so that none of them need be imported.
_BY_NAME: dict[tuple[str, str], Probed] = {
    ("numpy", "ndarray"): Probed(_array, lambda array, other: array.__setitem__(..., other)),
    ("pandas", "DataFrame"): _TABLE,
    ("pandas", "Series"): _TABLE,
    ("sqlite3", "Connection"): _TRANSACTION,
    ("psycopg", "BaseConnection"): _TRANSACTION,
    ("psycopg2", "connection"): _TRANSACTION,
    ("sqlite3", "Cursor"): Probed(lambda cursor: _transaction(cursor.connection)),
    ("psycopg", "BaseCursor"): Probed(lambda cursor: _transaction(cursor.connection)),
    ("requests", "Session"): _SESSION,
    ("httpx", "BaseClient"): _SESSION,
    ("itertools", "count"): Probed(_whole_number_position, _advance),
    ("_io", "_IOBase"): Probed(_file_position),
}
_REGISTERED = Probed(codec.encode, _take_attributes)


def probe_for(kind: type) -> Probed | None:
    known = (_BY_NAME.get((str(base.__module__).partition(".")[0], base.__name__)) for base in kind.__mro__)
    return REBUILT.get(kind) or next(filter(None, known), _REGISTERED if codec.is_registered(kind) else None)


def is_idle_connection(value: Any) -> bool:
    """Whether code that opens another in its place loses nothing."""
    if probe_for(type(value)) is _TRANSACTION:
        return _transaction(value) in (True, False)
    return holds_a_client(value)
