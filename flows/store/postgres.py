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
from crewledger.receipts.postgres import owners
from crewledger.receipts.postgres.connections import Connections
from crewledger.receipts.postgres.database import PostgresDatabase

STATE_SCHEMA = "crewledger_state"
LEDGER_SCHEMA = "crewledger_receipts"
#: What is true of the nodes that run now. It is no part of the stores, and is not migrated.
NODES_SCHEMA = "crewledger_nodes"

#: How long an attempt waits for the database to come back. It may hold a result that exists nowhere else.
ATTEMPT_PATIENCE = 900.0
#: The URLs that this process has opened. A worker's is kept out of its environment, which tools inherit.
opened_urls: list[str] = []


def open_postgres(url: str, directory: Path | None, *, vouch: bool = True) -> tuple[PostgresDatabase, Ledger]:
    """With a `directory`, that folder holds this node's locks and is tied to this store for good."""
    connections = Connections(url)
    locks = directory and private_directory(directory, "state directory") / "node"
    liveness = owners.NodeOwners(connections, NODES_SCHEMA, locks, vouch=vouch)
    state, receipts, nodes = (
        PostgresDatabase(connections, schema, liveness) for schema in (STATE_SCHEMA, LEDGER_SCHEMA, NODES_SCHEMA)
    )
    try:
        if directory:
            _require_own_store(directory, receipts)
        _, ledger = open_pair(state, receipts)
        if not nodes.tables():
            nodes.create(owners.SCHEMA, {})
        if directory:
            record_membership(directory, ledger.store_id)
    except BaseException:
        connections.close()
        raise
    connections.patience = ATTEMPT_PATIENCE
    opened_urls.append(url)
    return state, ledger


def _require_own_store(directory: Path, receipts: PostgresDatabase) -> None:
    """A node that changed stores would forget its receipts, and every effect could happen again."""
    if (member := directory / MEMBER_FILE).exists():
        if member.read_text().strip() != receipts.meta().get("store_id"):
            raise IncompatibleStore(
                f"the state directory {directory} belongs to a store that {receipts.connections.name} does not hold; "
                "correct the database URL or restore the database, or start afresh with another state directory"
            )
    elif any((directory / name).exists() for name in (STATE_FILE, LEDGER_FILE)):
        raise IncompatibleStore(
            f"the state directory {directory} holds jobs and receipts that {receipts.connections.name} knows nothing "
            "of; copy them with `crewledger migrate`, or name another state directory"
        )
