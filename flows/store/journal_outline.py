"""Reading a journal without its bodies, which hold nearly all of its bytes, and then only some of those."""

from __future__ import annotations

import json

from crewledger.flows.store.record_body import RecordBody
from crewledger.flows.store.records import Record
from crewledger.receipts.db.database import Database, Row, where

_COLUMNS = "began, ended, key, kind, name, status, repeatable, attempt, replays, ref, started_at, finished_at, format"
_TICKS_AT_A_TIME = 500


def records_without_bodies(database: Database, state_id: str) -> list[Record]:
    rows = database.read(f"SELECT {_COLUMNS} FROM journal WHERE state_id = ? ORDER BY began", [state_id])
    return [Record(**dict(row)) for row in rows]


def bodies(database: Database, state_id: str, ticks: list[int]) -> dict[int, RecordBody]:
    """By the tick at which each record began."""
    found: dict[int, RecordBody] = {}
    for start in range(0, len(ticks), _TICKS_AT_A_TIME):
        clause, values = where({"state_id = ?": state_id, "began IN ?": tuple(ticks[start : start + _TICKS_AT_A_TIME])})
        rows = database.read(f"SELECT began, body_json FROM journal {clause}", values)
        found |= {row["began"]: json.loads(row["body_json"]) for row in rows}
    return found


def receipt_heads(ledger: Database, state_id: str) -> list[Row]:
    """A job's receipts without their payloads and results."""
    columns = "receipt_id, operation_id, name, status, call_key, created_at, updated_at"
    return ledger.read(f"SELECT {columns} FROM receipts WHERE state_id = ? ORDER BY receipt_id", [state_id])
