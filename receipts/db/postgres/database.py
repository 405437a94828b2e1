"""One schema of a PostgreSQL database. Three mechanisms give it what a SQLite file has by nature.

Locks. A write with a `lock_key` takes that key's advisory lock, and runs beside writes with other keys. A write
without one runs alone. So what a write reads cannot change before it commits.

Known outcomes. Each write stores its id in `last_commits`. When the reply to a commit is lost, the next try takes the
lock and looks for that id, so the work is neither dropped nor done twice.

Detecting a restore. A schema's "place" is PostgreSQL's numbers for its server, database and `meta` table. A restored
dump has the same rows under new numbers.
"""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from crewledger.receipts.db.database import Cursor, Row, SchemaChange, Transaction
from crewledger.receipts.db.owners import Liveness
from crewledger.receipts.db.postgres import dialect
from crewledger.receipts.db.postgres.connections import Connection, Connections
from crewledger.receipts.db.postgres.owners import OWNERS_TABLE, NodeOwners
from crewledger.receipts.support.errors import IncompatibleStore, StoreError

T = TypeVar("T")

LEDGER_SCHEMA = "crewledger_receipts"
#: The owners of the nodes that run now. It is no part of the stores, and is not migrated.
NODES_SCHEMA = "crewledger_nodes"
#: How long a call waits for the database to come back. Its caller may hold a result that exists nowhere else.
_PATIENCE = 900.0
_LAST_COMMITS = "CREATE TABLE last_commits (writer TEXT PRIMARY KEY, write_id TEXT NOT NULL, at TIMESTAMPTZ NOT NULL)"
_META_NUMBER = "SELECT 'meta'::regclass::oid AS number"
_SET_PLACE = "INSERT INTO meta VALUES ('place', ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"


class PostgresTransaction:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor:
        return self.connection.execute(dialect.statement(sql), dialect.values(parameters))

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        # psycopg's `executemany` uses a pipeline, and no timeout frees the locks of a client frozen in one.
        for row in rows:
            self.execute(sql, row)


class _SchemaChange(PostgresTransaction):
    def __init__(self, connection: Connection, schema: str) -> None:
        super().__init__(connection)
        self.was_empty = not self.execute("SELECT 1 FROM pg_tables WHERE schemaname = ?", [schema]).rowcount

    def run_script(self, statements: str) -> None:
        self.connection.execute(dialect.schema(statements).encode(), prepare=False)


class PostgresDatabase:
    def __init__(self, connections: Connections, schema: str, owners: Liveness) -> None:
        self.connections, self.schema, self.owners = connections, schema, owners
        self.name = f"the schema {schema} of {connections.name}"
        self._opened_at: str | None = None

    def beside(self, schema: str) -> PostgresDatabase:
        """Another schema, on the same connections."""
        return PostgresDatabase(self.connections, schema, self.owners)

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        return self.connections.run(
            self.schema, lambda connection: PostgresTransaction(connection).execute(sql, parameters).fetchall()
        )

    def write(self, work: Callable[[Transaction], T], *, lock_key: str | None = None) -> T:
        write_id = uuid.uuid4().hex
        #: What `work` returned on each connection that was told to commit.
        unanswered: dict[str, T] = {}

        def attempt(connection: Connection) -> T:
            self._require_place(_place(connection, "BEGIN", lock_statements(self.schema, lock_key)))
            find = "SELECT writer FROM last_commits WHERE write_id = %s"
            earlier = connection.execute(find, [write_id]).fetchone() if unanswered else None
            result = unanswered[earlier["writer"]] if earlier else work(PostgresTransaction(connection))
            unanswered[connection.writer] = result
            # An earlier commit is visible even if no standby has it. Waiting for this one waits for that one too.
            connection.commit_with(
                f"INSERT INTO last_commits VALUES ('{connection.writer}', '{write_id}', now()) ON CONFLICT (writer) "
                "DO UPDATE SET write_id = excluded.write_id, at = excluded.at"
            )
            return result

        return self.connections.run(self.schema, attempt)

    def write_each(self, works: Mapping[str, Callable[[Transaction], T]]) -> Iterator[T | BaseException]:
        """One by one, since a transaction for several lock keys would have to keep out every other writer."""
        for lock_key, work in works.items():
            try:
                yield self.write(work, lock_key=lock_key)
            except Exception as error:
                yield error

    def meta(self) -> dict[str, str]:
        if (tables := self.tables()) and "meta" not in tables:
            raise IncompatibleStore(f"{self.name} holds another program's tables")
        return {row["name"]: row["value"] for row in self.read("SELECT name, value FROM meta")} if tables else {}

    def tables(self) -> list[str]:
        rows = self.read("SELECT tablename FROM pg_tables WHERE schemaname = ?", [self.schema])
        return [row["tablename"] for row in rows]

    def change_schema(self, work: Callable[[SchemaChange], None]) -> None:
        def attempt(connection: Connection) -> None:
            with connection.transaction():
                # A migration may compute between two statements for longer than an ordinary write is allowed to.
                connection.execute("SET LOCAL idle_in_transaction_session_timeout = '1min'")
                connection.execute(lock_statements(self.schema, None).encode(), prepare=False)
                change = _SchemaChange(connection, self.schema)
                if change.was_empty:
                    # IF NOT EXISTS would ask for the right to create it even where an administrator has done so.
                    if not change.execute("SELECT 1 FROM pg_namespace WHERE nspname = ?", [self.schema]).rowcount:
                        change.run_script(f"CREATE SCHEMA {self.schema}")
                    change.run_script(_LAST_COMMITS)
                work(change)
                if change.was_empty and self.schema != NODES_SCHEMA:
                    change.execute(_SET_PLACE, [_place(connection)])

        self.connections.run(self.schema, attempt)

    def stay(self) -> None:
        """From now on, refuse to write to a dump that has been restored under this process."""
        self._opened_at = self.connections.run(self.schema, _place)

    def has_moved(self) -> bool:
        """Whether the rows were written in another place than the one that `stay` found."""
        return self.meta().get("place") != self._opened_at

    def record_place(self) -> None:
        self.write(lambda transaction: transaction.execute(_SET_PLACE, [self._opened_at]).rowcount)

    def forget_old_commits(self) -> None:
        sql = b"DELETE FROM last_commits WHERE at < now() - interval '1 day'"
        self.connections.run(self.schema, lambda connection: connection.execute(sql))

    def check(self) -> None:
        self._require_place(self.connections.run(self.schema, _place, patient=False))

    def verify(self) -> None:
        for table in self.tables():
            self.read(f"SELECT COUNT(*) FROM {table}")

    def scrub(self) -> None:
        """PostgreSQL's log, replicas and backups are beyond a client's reach. This frees the dead rows for reuse."""
        sql = f"VACUUM {', '.join(self.tables())}".encode()
        self.connections.run(self.schema, lambda connection: connection.execute(sql))

    def copy_to(self, path: Path) -> None:
        raise StoreError(f"back up {self.connections.name} with pg_dump, which takes both schemas at one instant")

    def close(self) -> None:
        self.owners.close()
        self.connections.close()

    def _require_place(self, place: str) -> None:
        if self._opened_at not in (None, place):
            raise IncompatibleStore(f"{self.name} has been restored or replaced; restart this process")


def ledger_database(url: str, locks: Path | None = None, *, renew_leases: bool = True) -> PostgresDatabase:
    """The ledger's schema. A server that cannot be reached is refused now, and waited for from then on."""
    connections = Connections(url)
    owners = NodeOwners(connections, NODES_SCHEMA, locks, renew_leases=renew_leases)
    if not (nodes := PostgresDatabase(connections, NODES_SCHEMA, owners)).tables():
        nodes.change_schema(lambda change: change.run_script(OWNERS_TABLE) if change.was_empty else None)
    connections.patience = _PATIENCE
    return nodes.beside(LEDGER_SCHEMA)


def lock_statements(schema: str, lock_key: str | None) -> str:
    """The statements that take a write's lock, and hold it until the transaction ends."""
    whole = _lock_number(schema)
    if lock_key is None:
        return f"SELECT pg_advisory_xact_lock({whole})"
    own = _lock_number(f"{schema}/{lock_key}")
    return f"SELECT pg_advisory_xact_lock_shared({whole}); SELECT pg_advisory_xact_lock({own})"


def _place(connection: Connection, *first: str) -> str:
    """Where the connection's schema is. The statements `first` share the round trip."""
    cursor = connection.execute("; ".join([*first, _META_NUMBER]).encode(), prepare=False)
    while cursor.nextset():
        pass
    return f"{connection.database}/{cursor.fetchall()[0]['number']}"


def _lock_number(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:7], "big")
