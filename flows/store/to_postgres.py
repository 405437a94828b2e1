"""Copying a state directory into PostgreSQL: every table, in one transaction."""

from __future__ import annotations

import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

from psycopg import sql

from crewledger.flows.model.errors import Conflict
from crewledger.flows.store.directory import (
    LEDGER_FILE,
    MEMBER_FILE,
    STATE_FILE,
    open_directory,
    open_pair,
    record_membership,
)
from crewledger.flows.store.postgres import MIGRATED, open_postgres, require_member
from crewledger.receipts import IncompatibleStore, StoreError
from crewledger.receipts.db.postgres import dialect
from crewledger.receipts.db.postgres.connections import Connection
from crewledger.receipts.db.postgres.database import LEDGER_SCHEMA, PostgresDatabase, lock_statements
from crewledger.receipts.db.sqlite import SQLiteDatabase


def copy_to_postgres(directory: Path, url: str) -> dict[str, int] | None:
    """Return the rows copied from each table, or None if the directory is in this database already."""
    if not (directory / STATE_FILE).exists() and not (directory / LEDGER_FILE).exists():
        raise IncompatibleStore(f"{directory} is not a state directory: it holds no {STATE_FILE}")
    with ExitStack() as cleanup:
        sources = _lock_files(directory, cleanup)
        target, ledger = open_postgres(url, None)
        cleanup.callback(target.close)
        require_member(directory, ledger.database)

        def copy(connection: Connection) -> dict[str, int] | None:
            with connection.transaction():
                connection.execute("SET LOCAL idle_in_transaction_session_timeout = '10min'")
                connection.execute(lock_statements(target.schema, None).encode(), prepare=False)
                if (directory / MEMBER_FILE).exists() and MIGRATED in ledger.database.meta():
                    return None
                counts = {
                    table: count
                    for schema, source in zip((target.schema, LEDGER_SCHEMA), sources, strict=True)
                    for table, count in _copy_schema(source, connection, schema, target).items()
                }
                connection.execute(
                    f"INSERT INTO {LEDGER_SCHEMA}.meta VALUES ('{MIGRATED}', 'yes') ON CONFLICT DO NOTHING".encode()
                )
                # Before the commit, so that at no instant can both copies of the ledger be used.
                record_membership(directory, ledger.store_id)
                return counts

        # Do not retry a copy that lost its connection. The user can run the command again.
        target.connections.patience = 0
        try:
            return target.connections.run(target.schema, copy)
        except sqlite3.Error as error:
            raise StoreError(f"cannot read the state directory {directory}, so nothing was copied: {error}") from error


def _lock_files(directory: Path, cleanup: ExitStack) -> list[sqlite3.Connection]:
    """Lock both files. A program that has them open, however idle, would go on using them after the copy."""
    # Opening brings both to today's format. `open_directory` refuses one whose copy was begun before.
    if (directory / MEMBER_FILE).exists():
        stores = open_pair(SQLiteDatabase(directory / STATE_FILE), SQLiteDatabase(directory / LEDGER_FILE))
    else:
        stores = open_directory(directory)
    for store in stores:
        store.close()
    sources = []
    for name in (STATE_FILE, LEDGER_FILE):
        try:
            source = cleanup.enter_context(closing(sqlite3.connect(directory / name, timeout=2)))
            source.execute("PRAGMA locking_mode = EXCLUSIVE")
            source.execute("BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            if "database is locked" in str(error):
                raise Conflict(f"another program has {directory / name} open; stop it first, then migrate") from None
            raise StoreError(f"cannot read {directory / name}, so nothing was copied: {error}") from error
        sources.append(source)
    return sources


def _copy_schema(
    source: sqlite3.Connection, connection: Connection, schema: str, target: PostgresDatabase
) -> dict[str, int]:
    connection.execute(f"{lock_statements(schema, None)}; SET LOCAL search_path = {schema}".encode(), prepare=False)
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
