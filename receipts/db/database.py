"""What the ledger and the job store need of a database. Their SQL is the part that SQLite and PostgreSQL share."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol, TypeVar

from crewledger.receipts.db.owners import Liveness
from crewledger.receipts.support.errors import StoreError

T = TypeVar("T")
#: Indexed by column name; `dict(row)` works.
Row = Any


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Row | None: ...
    def fetchall(self) -> list[Row]: ...


class Transaction(Protocol):
    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor: ...
    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> object: ...


class SchemaChange(Transaction, Protocol):
    #: Whether the database had no tables when the transaction began.
    was_empty: bool

    def run_script(self, statements: str) -> None: ...


class Database(Protocol):
    name: str

    @property
    def owners(self) -> Liveness: ...

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]: ...

    def write(self, work: Callable[[Transaction], T], *, lock_key: str | None = None) -> T:
        """Run `work` atomically, perhaps on another thread or more than once, and return once it is synced to disk.

        No other write overlaps it, except that two with different lock keys may run side by side.
        """

    def write_each(self, works: Mapping[str, Callable[[Transaction], T]]) -> Iterator[T | BaseException]:
        """A `write` under each lock key, perhaps with a shared sync. Yields the result or the error of each."""

    def meta(self) -> dict[str, str]:
        """The `meta` table; empty for a database that has no schema yet."""

    def change_schema(self, work: Callable[[SchemaChange], None]) -> None:
        """Like a `write` that runs alone, but `work` may change tables. Creates the database if it is missing."""

    def check(self) -> None:
        """Raise a StoreError if the database is not fit for work."""

    def verify(self) -> None:
        """Read all that is stored, and raise a StoreError if any of it is damaged."""

    def scrub(self) -> None:
        """Leave nothing of what has been deleted or overwritten in the database's files."""

    def copy_to(self, path: Path) -> None:
        """Write a new file that holds the database as it stood at one instant. Writers are not held up."""

    def close(self) -> None: ...


def set_meta_once(database: Database, name: str, value: str) -> None:
    """Add a row to the `meta` table, unless it has one of that name."""
    sql = "INSERT INTO meta (name, value) VALUES (?, ?) ON CONFLICT (name) DO NOTHING"
    database.write(lambda transaction: transaction.execute(sql, (name, value)).rowcount, lock_key=name)


def is_url(place: object) -> bool:
    return isinstance(place, str) and "://" in place


def require_cluster_extra(module: str) -> None:
    if not find_spec(module):
        raise StoreError(f"this needs {module}, which is not installed; install crewledger with its `cluster` extra")


def ordered_id() -> str:
    """A version 7 UUID. These sort by time, so they page in order and an index on them grows at one end."""
    milliseconds, nanoseconds = divmod(time.time_ns(), 1_000_000)
    fraction = nanoseconds * 4096 // 1_000_000
    noise = int.from_bytes(os.urandom(8), "big") >> 2
    return str(uuid.UUID(int=milliseconds << 80 | 7 << 76 | fraction << 64 | 2 << 62 | noise))


def first_id_at(seconds: float) -> str:
    """No ordered id of that time or later sorts before this. It allows for the moment that making a row takes."""
    return str(uuid.UUID(int=int(max(0, seconds - 60) * 1000) << 80))


def created_at(an_ordered_id: str) -> float:
    return (uuid.UUID(an_ordered_id).int >> 80) / 1000


def where(conditions: dict[str, Any]) -> tuple[str, list[Any]]:
    """A WHERE clause from the conditions, each with one placeholder, whose value is not None. `IN ?` takes a tuple."""
    clauses: list[str] = []
    values: list[Any] = []
    for condition, value in conditions.items():
        if isinstance(value, tuple):
            clauses.append(condition.replace("?", f"({', '.join('?' * len(value)) or 'NULL'})"))
            values += value
        elif value is not None:
            clauses.append(condition)
            values.append(value)
    return ("WHERE " + " AND ".join(clauses) if clauses else ""), values


def storable(text: str | None) -> str | None:
    """Free text as every database takes it: valid UTF-8 without NUL."""
    return text and text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
