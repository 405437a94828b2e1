"""What waits for a person, read without payloads or states, so that it is cheap to count and to order."""

from __future__ import annotations

import time

from crewledger.receipts.db.database import Database, Row, where

#: The `crew_id IN ?` and `state_id = ?` conditions that narrow each query.
Narrowing = dict[str, "tuple[str, ...] | str | None"]

_JOBS = "jobs JOIN flow_states ON flow_uuid = jobs.state_id"
_IDS_AT_A_TIME = 500


def pending_approvals(ledger: Database, narrowing: Narrowing) -> list[Row]:
    clause, values = where({"status = ?": "pending", "expires_at > ?": time.time(), **narrowing})
    return ledger.read(
        f"SELECT approval_id, action_id, state_id, started_by, created_at, expires_at FROM approvals {clause}", values
    )


def deadlines(database: Database, state_ids: list[str]) -> dict[str, float | None]:
    """When each of these jobs times out. Those that have ended are left out."""
    found: dict[str, float | None] = {}
    for start in range(0, len(state_ids), _IDS_AT_A_TIME):
        clause, values = where({"state_id IN ?": tuple(state_ids[start : start + _IDS_AT_A_TIME])})
        rows = database.read(f"SELECT state_id, status, compensating, deadline FROM jobs {clause}", values)
        found |= {
            row["state_id"]: row["deadline"] for row in rows if row["status"] == "running" and not row["compensating"]
        }
    return found


def questions(database: Database, narrowing: Narrowing) -> list[Row]:
    phases = ("awaiting_feedback", "awaiting_approval", "executing")
    clause, values = where({"phase IN ?": phases, "kind = ?": "feedback", **narrowing})
    return database.read(
        f"SELECT key, action_id, due_at, deadline, timestamp FROM {_JOBS} JOIN waits USING (state_id) "
        f"{clause} AND settled_at IS NULL",
        values,
    )


def stopped_for_review(database: Database, narrowing: Narrowing) -> list[Row]:
    clause, values = where({"phase = ?": "needs_review", **narrowing})
    return database.read(f"SELECT action_id, state_id, timestamp FROM {_JOBS} {clause}", values)


def left_with_effects_to_undo(database: Database, narrowing: Narrowing) -> list[Row]:
    clause, values = where({"status <> ?": "running", **narrowing})
    return database.read(f"SELECT action_id, state_id, timestamp FROM {_JOBS} {clause} AND undo_incomplete = 1", values)


def receipts_listed_by_stopped_jobs(database: Database) -> list[Row]:
    """The `receipt_id` of each effect that a job under review has listed as uncertain, with the job's `state_id`."""
    return database.read(
        "SELECT receipt_id, state_id FROM jobs JOIN doubts USING (state_id) WHERE phase = 'needs_review'"
    )
