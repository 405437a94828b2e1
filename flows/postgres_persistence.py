"""`@persist` for the user's own Flows, in PostgreSQL, so that a state saved on one node is found on every other."""

from __future__ import annotations

import json
import os
from functools import cache
from typing import Any

from crewai.flow.async_feedback.types import PendingFeedbackContext
from crewai.flow.persistence.base import FlowPersistence
from pydantic import BaseModel, PrivateAttr
from pydantic_core import to_json

from crewledger.flows.store.postgres import opened_urls
from crewledger.receipts import StoreError
from crewledger.receipts.db.migrator import Schema
from crewledger.receipts.db.postgres.database import PostgresDatabase, ledger_database

# Apart from the job store: a job's Flow has the job's state id, and must not write over the job.
SCHEMA = "crewledger_persist"
_TABLES = """
CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE flow_states (flow_uuid TEXT PRIMARY KEY, method_name TEXT NOT NULL, state_json TEXT NOT NULL);
CREATE TABLE pending_feedback (flow_uuid TEXT PRIMARY KEY, context_json TEXT NOT NULL, state_json TEXT NOT NULL);
"""
_SAVE = (
    "INSERT INTO flow_states VALUES (?, ?, ?) "
    "ON CONFLICT (flow_uuid) DO UPDATE SET method_name = excluded.method_name, state_json = excluded.state_json"
)
_SAVE_PENDING = (
    "INSERT INTO pending_feedback VALUES (?, ?, ?) "
    "ON CONFLICT (flow_uuid) DO UPDATE SET context_json = excluded.context_json, state_json = excluded.state_json"
)


class PostgresFlowPersistence(FlowPersistence):
    """Keeps each Flow's latest state. Without a URL it uses the node's database. It connects on first use."""

    persistence_type: str = "PostgresFlowPersistence"
    #: Not a field, since CrewAI writes a persistence's fields into checkpoints.
    _url: str | None = PrivateAttr(None)

    def __init__(self, url: str | None = None, /, **fields: Any) -> None:
        super().__init__(**fields)
        self._url = url

    def init_db(self) -> None:
        self._database()

    def save_state(self, flow_uuid: str, method_name: str, state_data: dict[str, Any] | BaseModel) -> None:
        self._write(flow_uuid, (_SAVE, method_name, _dumps(state_data)))

    def load_state(self, flow_uuid: str) -> dict[str, Any] | None:
        rows = self._database().read("SELECT state_json FROM flow_states WHERE flow_uuid = ?", [flow_uuid])
        return dict(json.loads(rows[0]["state_json"])) if rows else None

    def save_pending_feedback(
        self, flow_uuid: str, context: PendingFeedbackContext, state_data: dict[str, Any] | BaseModel
    ) -> None:
        state = _dumps(state_data)
        self._write(flow_uuid, (_SAVE, context.method_name, state), (_SAVE_PENDING, _dumps(context.to_dict()), state))

    def load_pending_feedback(self, flow_uuid: str) -> tuple[dict[str, Any], PendingFeedbackContext] | None:
        for row in self._database().read("SELECT * FROM pending_feedback WHERE flow_uuid = ?", [flow_uuid]):
            return json.loads(row["state_json"]), PendingFeedbackContext.from_dict(json.loads(row["context_json"]))
        return None

    def clear_pending_feedback(self, flow_uuid: str) -> None:
        self._write(flow_uuid, ("DELETE FROM pending_feedback WHERE flow_uuid = ?",))

    def _write(self, flow_uuid: str, *statements: tuple[str, ...]) -> None:
        self._database().write(
            lambda transaction: [transaction.execute(sql, [flow_uuid, *rest]).rowcount for sql, *rest in statements],
            lock_key=flow_uuid,
        )

    def _database(self) -> PostgresDatabase:
        if not (url := self._url or os.environ.get("AIP_CREWAI_DATABASE_URL") or next(reversed(opened_urls), None)):
            raise StoreError("PostgresFlowPersistence needs a database: give it a URL, or set AIP_CREWAI_DATABASE_URL")
        return _open(url)


@cache
def _open(url: str) -> PostgresDatabase:
    database = ledger_database(url).beside(SCHEMA)
    Schema("Flow persistence", {1: [_TABLES]}).open(database, store_id="")
    return database


def _dumps(value: dict[str, Any] | BaseModel) -> str:
    return to_json(value, by_alias=False, fallback=str).decode()
