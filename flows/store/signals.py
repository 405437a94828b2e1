"""The `signals` table.

A signal has been read only if the journal holds a wait that returned it. So a wait that was cancelled, or that a fork
does not keep, leaves its signal for the next one.
"""

from __future__ import annotations

import json
import time
from typing import Any

from crewledger.flows.model.job import JobState
from crewledger.flows.model.waits import Wait
from crewledger.receipts.db.database import Database, Row, Transaction

_IS_UNREAD = (
    "(wait_key IS NULL OR wait_key NOT IN "
    "(SELECT ref FROM journal WHERE state_id = ? AND kind = 'wait' AND status = 'returned'))"
)


def find(transaction: Transaction, state_id: str, signal_id: str) -> Row | None:
    sql = "SELECT * FROM signals WHERE state_id = ? AND signal_id = ?"
    return next(iter(transaction.execute(sql, (state_id, signal_id)).fetchall()), None)


def count_unread(transaction: Transaction, state_id: str) -> int:
    sql = f"SELECT COUNT(*) AS unread FROM signals WHERE state_id = ? AND {_IS_UNREAD}"
    return int(transaction.execute(sql, (state_id, state_id)).fetchall()[0]["unread"])


def add(transaction: Transaction, state_id: str, name: str, signal_id: str, payload_json: str) -> None:
    transaction.execute(
        "INSERT INTO signals (state_id, sequence, name, signal_id, received_at, payload_json) "
        "SELECT ?, COALESCE(MAX(sequence), 0) + 1, ?, ?, ?, ? FROM signals WHERE state_id = ?",
        (state_id, name, signal_id, time.time(), payload_json, state_id),
    )


def take(transaction: Transaction, job: JobState, wait: Wait) -> dict[str, Any] | None:
    """Give the wait the oldest unread signal of its name, unless that came after the wait's timeout."""
    row = transaction.execute(
        f"SELECT * FROM signals WHERE state_id = ? AND name = ? AND {_IS_UNREAD} ORDER BY sequence LIMIT 1",
        (job.id, wait.details["name"], job.id),
    ).fetchone()
    if not row or (wait.due_at is not None and row["received_at"] > wait.due_at):
        return None
    sql = "UPDATE signals SET wait_key = ? WHERE state_id = ? AND sequence = ?"
    transaction.execute(sql, (wait.key, job.id, row["sequence"]))
    return {"signal_id": row["signal_id"], "payload": json.loads(row["payload_json"])}


def copy(transaction: Transaction, source_id: str, fork_id: str) -> None:
    columns = "sequence, name, signal_id, received_at, wait_key, payload_json"
    sql = f"INSERT INTO signals (state_id, {columns}) SELECT ?, {columns} FROM signals WHERE state_id = ?"
    transaction.execute(sql, (fork_id, source_id))


def unread(database: Database, state_id: str) -> list[Row]:
    sql = f"SELECT * FROM signals WHERE state_id = ? AND {_IS_UNREAD} ORDER BY sequence"
    return database.read(sql, (state_id, state_id))
