"""The two stores as two schemas of one PostgreSQL database, and the state directory of a node that uses them."""

from __future__ import annotations

from pathlib import Path

from crewledger.flows.store.directory import (
    LEDGER_FILE,
    MEMBER_FILE,
    STATE_FILE,
    open_pair,
    private_directory,
    record_membership,
)
from crewledger.receipts import IncompatibleStore, Ledger
from crewledger.receipts.db.database import Database
from crewledger.receipts.db.postgres.database import PostgresDatabase, ledger_database

STATE_SCHEMA = "crewledger_state"
#: In the ledger's `meta` once a state directory has been copied in whole.
MIGRATED = "migrated"
#: The URLs that this process has opened. A worker's environment holds none, because tools inherit it.
opened_urls: list[str] = []


def open_postgres(url: str, directory: Path | None, *, renew_leases: bool = True) -> tuple[PostgresDatabase, Ledger]:
    """With a `directory`, that folder holds this node's locks and is tied to this store for good."""
    receipts = ledger_database(
        url, directory and private_directory(directory, "state directory") / "node", renew_leases=renew_leases
    )
    state = receipts.beside(STATE_SCHEMA)
    try:
        if directory:
            _require_own_store(directory, receipts)
        _, ledger = open_pair(state, receipts)
        for database in (state, receipts):
            database.stay()
        if directory:
            record_membership(directory, ledger.store_id)
    except BaseException:
        receipts.close()
        raise
    opened_urls.append(url)
    return state, ledger


def require_member(directory: Path, receipts: Database) -> None:
    """A node that changed stores would forget its receipts, and every effect could happen again."""
    if (member := directory / MEMBER_FILE).exists() and member.read_text().strip() != receipts.meta().get("store_id"):
        raise IncompatibleStore(
            f"the state directory {directory} belongs to a store that {receipts.name} does not hold; "
            "correct the database URL or restore the database, or start afresh with another state directory"
        )


def _require_own_store(directory: Path, receipts: PostgresDatabase) -> None:
    require_member(directory, receipts)
    copied = (directory / MEMBER_FILE).exists() and MIGRATED in receipts.meta()
    if not copied and any((directory / name).exists() for name in (STATE_FILE, LEDGER_FILE)):
        raise IncompatibleStore(
            f"the state directory {directory} holds jobs and receipts that {receipts.connections.name} knows nothing "
            "of; copy them with `crewledger migrate`, or name another state directory"
        )
