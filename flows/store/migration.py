"""Copying a state directory into PostgreSQL: every table, in one transaction."""

from __future__ import annotations

import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

from psycopg import sql

from crewledger.flows.errors import Conflict
from crewledger.flows.job import OWNED
from crewledger.flows.store.directory import (
    LEDGER_FILE,
    MEMBER_FILE,
    STATE_FILE,
    open_directory,
    record_membership,
)
from crewledger.flows.store.postgres import open_postgres
from crewledger.receipts import IncompatibleStore, StoreError
from crewledger.receipts.postgres import dialect
from crewledger.receipts.postgres.connections import Connection
from crewledger.receipts.postgres.database import LEDGER_SCHEMA, PostgresDatabase, take_turn


def migrate(directory: Path, url: str) -> dict[str, int] | None:
    """Return the rows copied from each table, or None if the directory is in this database already."""
    if not (directory / STATE_FILE).exists() and not (directory / LEDGER_FILE).exists():
        raise IncompatibleStore(f"{directory} is not a state directory: it holds no {STATE_FILE}")
    if (directory / MEMBER_FILE).exists():
        open_postgres(url, directory)[0].close()
        return None
    with ExitStack() as cleanup:
        sources = _hold_still(directory, cleanup)
        target, ledger = open_postgres(url, None)
        cleanup.callback(target.close)
        # A copy that was cut off may have been committed, so it is not tried again for long.
        target.connections.patience = 0

        def copy(connection: Connection) -> dict[str, int]:
            with connection.transaction():
                connection.execute("SET LOCAL idle_in_transaction_session_timeout = '10min'")
                return {
                    table: count
                    for schema, source in zip((target.schema, LEDGER_SCHEMA), sources, strict=True)
                    for table, count in _copy_schema(source, connection, schema, target).items()
                }

        try:
            counts = target.connections.run(target.schema, copy)
        except sqlite3.Error as error:
            raise StoreError(f"cannot read the state directory {directory}, so nothing was copied: {error}") from error
        record_membership(directory, ledger.store_id)
        return counts


def _hold_still(directory: Path, cleanup: ExitStack) -> list[sqlite3.Connection]:
    """Take the write lock of both files, and refuse them if any work on them is still going on."""
    state, ledger = open_directory(directory)
    cleanup.callback(state.close)
    cleanup.callback(ledger.close)
    sources = []
    for name in (STATE_FILE, LEDGER_FILE):
        sources.append(cleanup.enter_context(closing(sqlite3.connect(directory / name, timeout=30))))
        sources[-1].execute("BEGIN IMMEDIATE")
    attempts = state.read(
        "SELECT state_json ->> 'owner' AS owner FROM jobs JOIN flow_states ON flow_uuid = state_id "
        "WHERE phase IN (?, ?)",
        OWNED,
    )
    if any(state.owners.alive(row["owner"]) for row in attempts) or ledger.receipts(status="pending", limit=1):
        raise Conflict(f"a job or an effect is executing on {directory}; let it end or stop it, then migrate")
    return sources


def _copy_schema(
    source: sqlite3.Connection, connection: Connection, schema: str, target: PostgresDatabase
) -> dict[str, int]:
    connection.execute(f"{take_turn(schema, None)}; SET LOCAL search_path = {schema}".encode(), prepare=False)
    for row in source.execute("SELECT name, value FROM meta"):
        connection.execute("INSERT INTO meta VALUES (%s, %s) ON CONFLICT DO NOTHING", row)
    tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite_%' AND name <> 'meta'"
    counts = {}
    for (table,) in source.execute(tables).fetchall():
        if connection.execute(sql.SQL("SELECT 1 FROM {} LIMIT 1").format(sql.Identifier(table))).rowcount:
            raise Conflict(f"{target.connections.name} already holds {table}; migrate into an empty database")
        counts[table] = _copy_table(source, connection, table)
    return counts


def _copy_table(source: sqlite3.Connection, connection: Connection, table: str) -> int:
    name = sql.Identifier(table)
    rows = source.execute(f"SELECT * FROM {name.as_string()}")
    columns = sql.SQL(", ").join(sql.Identifier(column[0]) for column in rows.description)
    cursor = connection.cursor()
    with cursor.copy(sql.SQL("COPY {} ({}) FROM STDIN").format(name, columns)) as copy:
        for row in rows:
            copy.write_row(dialect.values(row))
    counters = "SELECT attname FROM pg_attribute WHERE attrelid = %s::regclass AND attidentity <> ''"
    for counter in connection.execute(counters, [table]).fetchall():
        advance = sql.SQL("SELECT setval(pg_get_serial_sequence(%s, %s), MAX({})) FROM {}")
        connection.execute(advance.format(sql.Identifier(counter["attname"]), name), [table, counter["attname"]])
    return cursor.rowcount
