"""A job's event log: numbered from 0 without gaps, in the transaction that saves the state which counts them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any, NamedTuple

from crewledger.flows.model import gateway_json
from crewledger.flows.model.job import Event
from crewledger.receipts.db.database import Database, Transaction


class StoredEvent(NamedTuple):
    sequence: int
    name: str
    time: str
    data_json: str

    @property
    def terminal(self) -> bool:
        return self.name in ("completed", "failed", "cancelled")

    def to_json(self) -> str:
        name = gateway_json.dumps(self.name)
        return f'{{"event":{name},"sequence":{self.sequence},"time":"{self.time}","data":{self.data_json}}}'

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(self.to_json()))


def append_events(transaction: Transaction, state_id: str, first: int, events: Sequence[Event]) -> None:
    if events:
        now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        transaction.executemany(
            "INSERT INTO events (state_id, sequence, name, time, data_json) VALUES (?, ?, ?, ?, ?)",
            [
                (state_id, first + index, event.name, now, gateway_json.dumps(event.data))
                for index, event in enumerate(events)
            ],
        )


def reopen_log(transaction: Transaction, state_id: str, count: int) -> None:
    """Readers stop at an ending, so the ending of a job that goes on is renamed. Its number and data stay."""
    transaction.execute(
        "UPDATE events SET name = 'interrupted' WHERE state_id = ? AND sequence = ? AND name IN "
        "('failed', 'cancelled')",
        (state_id, count - 1),
    )


def read_events(database: Database, state_id: str, cursor: int, limit: int) -> list[StoredEvent]:
    rows = database.read(
        "SELECT sequence, name, time, data_json FROM events WHERE state_id = ? AND sequence >= ? "
        "ORDER BY sequence LIMIT ?",
        (state_id, cursor, limit),
    )
    return [StoredEvent(row["sequence"], row["name"], row["time"], row["data_json"]) for row in rows]
