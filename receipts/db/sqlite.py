"""A SQLite file that many threads and processes share, with every commit synced."""

from __future__ import annotations

import os
import shutil
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar
from weakref import WeakSet, finalize

import portalocker

from crewledger.receipts.db import scrubbing
from crewledger.receipts.db.database import Cursor, Row, SchemaChange, Transaction
from crewledger.receipts.db.files import open_private
from crewledger.receipts.db.forking import ForkGate
from crewledger.receipts.db.owners import Owners
from crewledger.receipts.support.errors import IncompatibleStore, StoreError, StoreFull

T = TypeVar("T")
#: The first version that has RETURNING.
MINIMUM_VERSION = (3, 35, 0)
BUSY_SECONDS = 30
#: How long a scrub waits for readers while it holds up the writers.
_BRIEFLY = 0.25
#: So many writes of one caller share a transaction. More would keep the other processes waiting.
_WRITES_TOGETHER = 50
#: A disk that was full has room again once a write of this size succeeds. A smaller one would prove too little.
ROOM_BYTES = 1024 * 1024

_databases: WeakSet[SQLiteDatabase] = WeakSet()
_fork_gate = ForkGate()


def _disconnect_all() -> None:
    _fork_gate.shut()
    for database in list(_databases):
        database.disconnect()


def _restart_all() -> None:
    _fork_gate.reset()
    for database in _databases:
        # If a child kept an idle owner's lock, the parent's next work would look alive after its death.
        database.owners.close()
        database.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_disconnect_all, after_in_parent=_fork_gate.open, after_in_child=_restart_all)


@dataclass
class _Write:
    work: Callable[[Transaction], Any]
    done: bool = False
    result: Any = None
    error: BaseException | None = None


class _SchemaChange:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.was_empty = not connection.execute("SELECT 1 FROM sqlite_master").fetchall()

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor:
        return self._connection.execute(sql, parameters)

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> object:
        return self._connection.executemany(sql, rows)

    def run_script(self, statements: str) -> None:
        """One statement at a time, because `executescript` would commit the open transaction."""
        statement = ""
        for part in statements.split(";"):
            statement += f"{part};"
            if sqlite3.complete_statement(statement):
                self.execute(statement)
                statement = ""
        self.execute(statement)


class SQLiteDatabase:
    def __init__(self, path: Path) -> None:
        if sqlite3.sqlite_version_info < MINIMUM_VERSION:
            raise StoreError(
                f"crewledger needs SQLite {'.'.join(map(str, MINIMUM_VERSION))} or newer, and this Python has "
                f"{sqlite3.sqlite_version}; upgrade the system's SQLite, or use a Python that brings a newer one"
            )
        self.path = path.resolve()
        self.name = str(path)
        self._locks = self.path.with_name(f"{self.path.name}-locks")
        self.owners = Owners(self._locks / "owners")
        #: Tells the other processes that a write found the disk full. An empty file needs no room.
        self._full_marker = self._locks / "full"
        self._was_full = False
        self._damage: str | None = None
        self._inode: int | None = None
        self._idle: deque[sqlite3.Connection] = deque()
        self._idle_lock_files: deque[IO[bytes]] = deque()
        # Not only on `close`: an abandoned attempt may use the database after that.
        finalize(self, _close_all, self._idle, self._idle_lock_files)
        self.start_afresh()
        _databases.add(self)

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        with self._connection() as connection:
            return connection.execute(sql, parameters).fetchall()

    def write(self, work: Callable[[Transaction], T], *, lock_key: str | None = None) -> T:
        """Writes that arrive while another is being synced go into one transaction, and share the next sync."""
        self._await_commit([write := _Write(work)])
        if write.error:
            raise write.error
        return write.result  # type: ignore[no-any-return]

    def write_each(self, works: Mapping[str, Callable[[Transaction], T]]) -> Iterator[T | BaseException]:
        writes = list(map(_Write, works.values()))
        for start in range(0, len(writes), _WRITES_TOGETHER):
            self._await_commit(together := writes[start : start + _WRITES_TOGETHER])
            yield from (write.error or write.result for write in together)

    def meta(self) -> dict[str, str]:
        if not self.path.exists():
            return {}
        with self._named_errors(), self._opening():
            tables = [row["name"] for row in self.read("SELECT name FROM sqlite_master WHERE type = 'table'")]
        if tables and "meta" not in tables:
            raise IncompatibleStore(f"{self.name} holds another program's tables")
        return {row["name"]: row["value"] for row in self.read("SELECT name, value FROM meta")} if tables else {}

    def change_schema(self, work: Callable[[SchemaChange], None]) -> None:
        with self._named_errors(), self._opening():
            with suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
            with self._connection() as connection, self._writers_lock():
                connection.execute("PRAGMA journal_mode = WAL")
                connection.execute("BEGIN IMMEDIATE")
                work(change := _SchemaChange(connection))
                if change.was_empty:
                    connection.execute(scrubbing.MARK_AS_ZEROED)
                connection.execute("COMMIT")

    def check(self) -> None:
        self.read("SELECT name FROM meta")
        if self._damage:
            raise StoreError(self._damage)
        with self._named_errors():
            self._require_same_file()
            if self._was_full or self._full_marker.exists() or shutil.disk_usage(self.path).free < ROOM_BYTES:
                self._make_room()
                self._was_full = False
                self._full_marker.unlink(missing_ok=True)

    def verify(self) -> None:
        if (finding := self.read("PRAGMA integrity_check(1)")[0][0]) != "ok":
            raise StoreError(f"{self.name} is damaged ({' '.join(finding.split())}); restore it from a backup")

    def scrub(self) -> None:
        first_page, give_up = 0, time.monotonic() + BUSY_SECONDS
        while True:
            try:
                # A connection of its own, whose cache holds no page with old bytes.
                with (
                    self._named_errors(),
                    _fork_gate,
                    closing(self._connect(_BRIEFLY)) as connection,
                    self._writers_lock(),
                ):
                    if not scrubbing.scrub_part(connection, self.path, first_page):
                        return
                first_page, give_up = first_page + scrubbing.PAGES_AT_A_TIME, time.monotonic() + BUSY_SECONDS
            except scrubbing.InUse:
                if time.monotonic() > give_up:
                    problem = f"a reader keeps old pages of {self.name} in its log; close that program and try again"
                    raise StoreError(problem) from None
                time.sleep(_BRIEFLY)
            # The lock is not fair, so give the waiting writers time to take it.
            time.sleep(0.005)

    def copy_to(self, path: Path) -> None:
        with self._connection() as connection:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            connection.execute("VACUUM INTO ?", [str(path.absolute())])
            with closing(sqlite3.connect(path)) as copy:
                copy.execute("PRAGMA journal_mode = WAL")

    def close(self) -> None:
        self.owners.close()
        self.disconnect()

    def disconnect(self) -> None:
        _close_all(self._idle, self._idle_lock_files)

    def start_afresh(self) -> None:
        self._waiting: deque[_Write] = deque()
        self._committed = threading.Condition(threading.Lock())
        self._committing = False

    def _make_room(self) -> None:
        # SQLite reuses its log only after a checkpoint. In many of its versions a checkpoint that races another
        # process's commit can lose that commit, so this one holds the writers' lock as the automatic ones do.
        with self._connection() as connection, self._writers_lock():
            connection.execute("PRAGMA wal_checkpoint").fetchall()
        probe = f"INSERT OR REPLACE INTO meta VALUES ('probe', hex(randomblob({ROOM_BYTES // 2})))"
        self.write(lambda transaction: transaction.execute(probe).rowcount)
        self.write(lambda transaction: transaction.execute("DELETE FROM meta WHERE name = 'probe'").rowcount)

    def _require_same_file(self) -> None:
        """Refuse a file that was deleted or replaced: an open connection would go on writing to the old one."""
        with suppress(FileNotFoundError):
            inode = self.path.stat().st_ino
            self._inode = self._inode or inode
            if inode == self._inode:
                return
        raise StoreError(f"{self.name} was deleted or replaced while in use; restore it and start again")

    def _await_commit(self, writes: list[_Write]) -> None:
        with self._committed:
            self._waiting.extend(writes)
            self._committed.wait_for(lambda: writes[-1].done or not self._committing)
            if leads := not writes[-1].done:
                self._committing = True
        if leads:
            try:
                self._commit()
            finally:
                with self._committed:
                    self._committing = False
                    self._committed.notify_all()

    def _commit(self) -> None:
        batch: list[_Write] = []
        try:
            with self._connection() as connection, self._writers_lock():
                self._require_same_file()
                connection.execute("BEGIN IMMEDIATE")
                # Take the batch under the lock, so that it has the writes which came while another process synced.
                batch = self._take_waiting()
                if len(batch) == 1:
                    batch[0].result = batch[0].work(connection)
                else:
                    for write in batch:
                        _run_apart(write, connection)
                connection.execute("COMMIT")
        except BaseException as error:
            batch = batch or self._take_waiting()
            shared = error if isinstance(error, Exception) else StoreError(f"a write to {self.name} was interrupted")
            for write in batch:
                write.error = write.error or shared
            if shared is not error:
                raise
        finally:
            for write in batch:
                write.done = True

    def _take_waiting(self) -> list[_Write]:
        return [self._waiting.popleft() for _ in range(len(self._waiting))]

    @contextmanager
    def _writers_lock(self) -> Iterator[None]:
        """SQLite waits for another process by sleeping, up to 100 ms at a time. A file lock wakes the next at once."""
        try:
            file = self._idle_lock_files.pop()
        except IndexError:
            self._locks.mkdir(mode=0o700, exist_ok=True)
            file = open_private(self._locks / "writing")
        try:
            portalocker.lock(file, portalocker.LOCK_EX)
            yield
        finally:
            portalocker.unlock(file)
            self._idle_lock_files.append(file)

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        with self._named_errors(), _fork_gate:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._connect()
            try:
                yield connection
            finally:
                if connection.in_transaction:
                    connection.rollback()
                self._idle.append(connection)

    def _connect(self, busy_seconds: float | None = None) -> sqlite3.Connection:
        self._require_same_file()
        # mode=rw: a file that has gone missing must not come back empty.
        uri = f"{self.path.as_uri()}?mode=rw"
        connection = sqlite3.connect(
            uri, timeout=busy_seconds or BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
        )
        connection.row_factory = sqlite3.Row
        connection.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON")
        return connection

    @contextmanager
    def _opening(self) -> Iterator[None]:
        """SQLite does not wait for a file that is being switched to WAL, so openers take turns."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._locks.mkdir(mode=0o700, exist_ok=True)
        with open_private(self._locks / "opening") as lock:
            portalocker.lock(lock, portalocker.LOCK_EX)
            try:
                yield
            finally:
                portalocker.unlock(lock)

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            # Python 3.10 gives no error code, only SQLite's text for it.
            text = str(error)
            if text.startswith(("database disk image is malformed", "malformed database", "file is not a database")):
                self._damage = f"{self.name} is damaged ({error}); restore it from a backup"
                raise StoreError(self._damage) from error
            if text.startswith(("database or disk is full", "disk I/O error")):
                self._was_full = True
                with suppress(OSError):
                    self._full_marker.touch(0o600)
                raise StoreFull(f"cannot write to {self.name} ({error}); check the disk for free space") from error
            raise StoreError(f"cannot use {self.name}: {error}") from error


def _close_all(*pools: deque[Any]) -> None:
    for idle in pools:
        with suppress(IndexError):
            while True:
                idle.pop().close()


def _run_apart(write: _Write, connection: sqlite3.Connection) -> None:
    """Run one write of a batch so that its refusal undoes no other."""
    connection.execute("SAVEPOINT one")
    try:
        write.result = write.work(connection)
    except sqlite3.Error:
        raise
    except Exception as error:
        write.error = error
        connection.execute("ROLLBACK TO one")
    connection.execute("RELEASE one")
