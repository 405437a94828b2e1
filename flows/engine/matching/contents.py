"""Digests of objects that cannot be stored, by which two calls that take them are told apart."""

from __future__ import annotations

import copyreg
import hashlib
import io
import socket
import sqlite3
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

from pydantic import BaseModel

from crewledger.flows.engine.users_code import is_users_module
from crewledger.receipts import UnstorableValue, codec

_CREDENTIALS = frozenset(
    "access_key access_token api_key api_secret api_token apikey auth auth_token authorization aws_access_key_id "  # noqa: SIM905
    "aws_secret_access_key aws_session_token bearer_token client_secret cookie cookies credentials jwt passwd password "
    "private_key refresh_token secret secret_key session_token token x_api_key".split()
)
#: A connection, a client or one of CrewAI's objects is known by those of these attributes that it has.
_ADDRESS = (
    *("name", "role", "goal", "description", "model", "mode", "host", "_host", "port", "user", "username", "database"),
    *("db", "dsn", "url", "base_url", "endpoint", "_endpoint", "region", "project", "organization", "headers"),
    "connection_pool",
)
_HELPER_MODULES = ("_thread", "threading", "ssl", "logging", "asyncio", "_asyncio", "queue", "concurrent", "weakref")
_SCALARS = (str, int, float, bool, bytes, type(None))
_DEEPEST = 60
_SECRET_ROUNDS = 50_000


class Unknowable(Exception):
    """The value has contents that cannot be read, or too many."""


class Reader:
    """Reads up to `budget` values. Unless it is `thorough`, an object of a library counts by its address alone."""

    def __init__(self, budget: int, *, thorough: bool) -> None:
        self._budget = self._left = budget
        self._thorough = thorough
        self._enclosing: list[int] = []
        #: The credentials that were left out. They must stay in memory.
        self.credentials: list[Any] = []

    def digest(self, value: Any, owner: Any = None) -> str:
        self._left, self._enclosing = self._budget, [id(owner)]
        try:
            return hashlib.sha256(ascii(self._read(value)).encode()).hexdigest()[:16]
        except Unknowable:
            raise
        except Exception as error:
            # Reading runs the object's own code, which may fail in any way.
            raise Unknowable from error

    def without_credentials(self, named: Mapping[Any, Any]) -> dict[Any, Any]:
        kept = {}
        for name, value in list(named.items()):
            if is_credential(name):
                self.credentials.append(value if type(value) in _SCALARS else None)
            else:
                kept[name] = value
        return kept

    def _read(self, value: Any) -> Any:
        self._spend(1)
        if type(value) in _SCALARS:
            return hex(value) if type(value) is int else value
        if id(value) in self._enclosing:
            return "cycle", self._enclosing.index(id(value))
        if len(self._enclosing) > _DEEPEST:
            raise Unknowable
        self._enclosing.append(id(value))
        try:
            return type(value).__name__, self._parts(value)
        finally:
            self._enclosing.pop()

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple, set, frozenset, dict):
            if len(value) > self._left:
                raise Unknowable
            items = self.without_credentials(value).items() if kind is dict else list(value)
            parts = [self._read(item) for item in items]
            return parts if kind in (list, tuple) else sorted(map(ascii, parts))
        if isinstance(value, type | ModuleType):
            return value.__name__
        if isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__qualname__, self._read([value.__code__.co_code, value.__defaults__, cells])
        if isinstance(value, MethodType):
            return value.__name__, self._read(value.__self__)
        if hasattr(kind, "get_secret_value"):
            self.credentials.append(value.get_secret_value())
            return None
        if isinstance(value, io.BytesIO | io.StringIO):
            return value.getvalue() if self._thorough else None
        if is_resource(value):
            return self._address(value)
        if codec.is_registered(kind):
            self._spend(getattr(value, "size", 1) // 10)
        elif (own := attributes(value)) is not None and (
            self._thorough or is_users_module(str(kind.__module__)) or _is_record(value)
        ):
            return self._read(own)
        with suppress(UnstorableValue):
            if not isinstance(value, Mapping):
                return codec.canonical(codec.encode(value))
        if isinstance(value, Mapping):
            self._spend(len(value))
            return self._read(dict(value))
        if not self._thorough:
            return self._address(value)
        # What `copy` would make the object from. It raises for native state that Python cannot see.
        recipe = value.__reduce_ex__(4)
        return recipe if isinstance(recipe, str) else self._read([*recipe[1:3], *(list(x or ()) for x in recipe[3:5])])

    def _address(self, value: Any) -> Any:
        if isinstance(value, sqlite3.Connection):
            with suppress(sqlite3.Error):
                return _database_files(value)
        if isinstance(value, socket.socket):
            with suppress(OSError):
                return value.getpeername()
        found = {}
        for name in _ADDRESS:
            # Asking a proxy for a name that it lacks may create something, or call a server.
            if hasattr(type(value), name) or name in getattr(value, "__dict__", ()):
                with suppress(Exception):
                    found[name] = _address_part(getattr(value, name))
        return self._read(found)

    def _spend(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            raise Unknowable


def is_credential(name: Any) -> bool:
    return isinstance(name, str) and name.lower().replace("-", "_").lstrip("_") in _CREDENTIALS


def attributes(value: Any) -> dict[str, Any] | None:
    """All the state of an object whose classes are written in Python. None for any other."""
    if issubclass(type(value), BaseModel):
        return codec.members(value)
    kind = type(value)
    if kind is object or not all(map(codec.is_written_in_python, kind.__mro__[:-1])):
        return None
    slots = {name: getattr(value, name) for name in copyreg._slotnames(kind) if hasattr(value, name)}  # type: ignore[attr-defined]
    return {**getattr(value, "__dict__", {}), **slots}


def is_resource(value: Any) -> bool:
    """A library's connection, client or helper, which each process makes anew. An iterator is data."""
    kind = type(value)
    if not codec.NEVER_STORED.isdisjoint(kind.__mro__):
        return True
    if is_users_module(str(kind.__module__)) or (hasattr(kind, "__next__") and not isinstance(value, io.IOBase)):
        return False
    closes = any(hasattr(kind, name) for name in ("close", "aclose")) and not hasattr(kind, "__array_interface__")
    is_reply = kind.__name__.endswith("Response")
    return (closes and not is_reply) or str(kind.__module__).partition(".")[0] in _HELPER_MODULES


def secret_digest(secret: Any) -> str:
    """Slow to make, so that a stored digest does not give away a short secret."""
    return hashlib.pbkdf2_hmac("sha256", ascii(secret).encode(), b"crewledger argument", _SECRET_ROUNDS).hex()[:16]


def _is_record(value: Any) -> bool:
    return isinstance(value, BaseModel) or hasattr(value, "__dataclass_fields__")


def _database_files(connection: sqlite3.Connection) -> list[str]:
    cursor = connection.cursor()
    cursor.row_factory = None
    return [path for _, _, path in cursor.execute("PRAGMA database_list") if path]


def _address_part(part: Any) -> Any:
    if type(part) in _SCALARS:
        return part
    if isinstance(part, Mapping):
        return {name: item for name, item in part.items() if type(item) is str and str(name).lower() != "user-agent"}
    text = str(part)
    return None if " at 0x" in text else text
