"""One process's connections to PostgreSQL, which reconnect after a restart and keep the password out of errors."""

from __future__ import annotations

import os
import random
import re
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.adapt import Buffer, Loader
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg.rows import DictRow, dict_row

from crewledger.receipts.support.errors import StoreError, StoreFull, StoreUnavailable

T = TypeVar("T")

_KEPT_IDLE = 8
_DEFAULTS = {
    "application_name": "crewledger",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "15000",
    "target_session_attrs": "read-write",
}
# The first two end the transaction of a node that froze or vanished in it, and so free its locks. The last makes a
# commit wait for the disk, and for the disks of synchronous standbys, whatever the server's setting is or becomes.
_SESSION = b"""
SET idle_in_transaction_session_timeout = '3s';
SET tcp_user_timeout = '10s';
SET default_transaction_isolation = 'read committed';
SET extra_float_digits = 3;
SET client_min_messages = warning;
SELECT set_config('synchronous_commit', CASE setting WHEN 'remote_apply' THEN setting ELSE 'on' END, false)
FROM current_setting('synchronous_commit') AS setting
"""
_DATABASE = b"""
SELECT system_identifier || '/' || oid AS database
FROM pg_control_system(), pg_database WHERE datname = current_database()
"""
_TRANSIENT = (errors.IdleInTransactionSessionTimeout, errors.ReadOnlySqlTransaction, psycopg.OperationalError)


class Connection(psycopg.Connection[DictRow]):
    #: Its row in a schema's `last_commits`.
    writer: str
    #: The server and the database, by numbers that a standby shares and a restored dump does not.
    database: str
    schema: str | None = None

    def commit_with(self, statement: str) -> None:
        """Run a last statement and commit. A commit that the synchronous standbys may lack counts as unanswered."""
        sources: list[str | None] = []

        def note(notice: errors.Diagnostic) -> None:
            sources.append(notice.source_function)

        self.add_notice_handler(note)
        try:
            self.execute(f"{statement}; COMMIT".encode(), prepare=False)
        finally:
            self.remove_notice_handler(note)
        # If its wait for a standby is cancelled, PostgreSQL reports success with a warning that has no code of its own.
        if "SyncRepWaitForLSN" in sources:
            self.close()
            raise psycopg.OperationalError("the wait for a synchronous standby was cancelled")


class _Number(Loader):
    """SUM and AVG give numbers as SQLite's do, not Decimals."""

    def load(self, data: Buffer) -> int | float:
        text = bytes(data)
        return float(text) if b"." in text else int(text)


class Connections:
    def __init__(self, url: str) -> None:
        self._options: dict[str, Any] = {**_DEFAULTS, **_parse(url), "client_encoding": "UTF8"}
        host, port, database = (self._options.get(name, "") for name in ("host", "port", "dbname"))
        self.name = f"PostgreSQL at {host}{port and ':'}{port}/{database}"
        #: For how many seconds of an outage a call waits for its end.
        self.patience = 0.0
        #: When a call last failed to reach the server, on the monotonic clock.
        self.last_failure = float("-inf")
        self._outage_began: float | None = None
        self._idle: deque[Connection] = deque()
        self._pid = os.getpid()

    def run(self, schema: str, use: Callable[[Connection], T], *, patient: bool = True) -> T:
        """Call `use`, and again on a new connection for as long as the server is unreachable, up to `patience`."""
        began, tries = time.monotonic(), 0
        while True:
            tries += 1
            try:
                with self._connection(schema) as connection:
                    result = use(connection)
            except errors.DeadlockDetected:
                continue
            except errors.DiskFull as error:
                raise StoreFull(f"cannot write to {self._describe(error)}; check its disk for free space") from None
            except psycopg.Error as error:
                if not isinstance(error, _TRANSIENT) or isinstance(error, errors.ProgramLimitExceeded):
                    raise StoreError(f"cannot use {self._describe(error)}") from None
                self.last_failure = now = time.monotonic()
                self._outage_began = began = min(began, self._outage_began or now)
                # The idle connections are probably dead too. Close them, and always try once more on a new one.
                self.close()
                if tries > 1 and (not patient or now - began >= self.patience):
                    raise StoreUnavailable(f"cannot reach {self._describe(error)}") from None
                time.sleep(random.uniform(0, min(0.05 * (tries - 1), 0.5)))
            else:
                self._outage_began = None
                return result

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._next_idle().close()

    @contextmanager
    def _connection(self, schema: str) -> Iterator[Connection]:
        try:
            connection = self._next_idle()
        except IndexError:
            connection = self._connect()
        try:
            if connection.schema != schema:
                connection.execute(f"SET search_path = {schema}".encode(), prepare=False)
                connection.schema = schema
            yield connection
        finally:
            if connection.info.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
                with suppress(psycopg.Error):
                    connection.rollback()
            if connection.info.transaction_status == TransactionStatus.IDLE and len(self._idle) < _KEPT_IDLE:
                self._idle.append(connection)
            else:
                connection.close()

    def _next_idle(self) -> Connection:
        if self._pid != os.getpid():
            # A forked child must neither use nor close its parent's connections.
            self._pid, self._idle = os.getpid(), deque()
        return self._idle.pop()

    def _connect(self) -> Connection:
        connection = Connection.connect(autocommit=True, row_factory=dict_row, **self._options)
        connection.writer = uuid.uuid4().hex
        connection.adapters.register_loader("numeric", _Number)
        try:
            if (encoding := connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
                raise StoreError(f"{self.name} has the encoding {encoding}; create the database with ENCODING 'UTF8'")
            connection.execute(_SESSION, prepare=False)
            connection.database = connection.execute(_DATABASE).fetchall()[0]["database"]
        except BaseException:
            connection.close()
            raise
        return connection

    def _describe(self, error: psycopg.Error) -> str:
        """The first line of the error, without the password. Later lines may quote a row."""
        text = " ".join(str(error).partition("\n")[0].split())
        if password := self._options.get("password"):
            text = re.sub(rf"(?<!\w){re.escape(password)}(?!\w)", "***", text)
        return f"{self.name}: {text}"


def _parse(url: str) -> dict[str, Any]:
    # libpq would take part of a password with a bare @ or / for the host, and quote it in its errors.
    with suppress(psycopg.Error, UnicodeError):
        if re.fullmatch(r"postgres(ql)?://([^@/]*@)?[^@]*", url.strip()):
            return conninfo_to_dict(url.strip())
    raise StoreError(
        "the database URL (AIP_CREWAI_DATABASE_URL, --database-url) must read "
        "postgresql://user:password@host:port/database, with any @, / or % in the password percent-encoded"
    )
