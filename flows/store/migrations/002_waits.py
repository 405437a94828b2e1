"""Fill `waits` from the states of the jobs that wait. This reads plain JSON, so that it outlasts today's classes."""

import json
from contextlib import suppress
from datetime import datetime

from crewledger.receipts.db.database import Transaction


def migrate(transaction: Transaction) -> None:
    waiting = transaction.execute(
        "SELECT state_id, state_json FROM jobs JOIN flow_states ON flow_uuid = state_id "
        "WHERE phase IN ('awaiting_approval', 'awaiting_feedback')"
    )
    for job in waiting.fetchall():
        # A damaged state is reported when that job is read, and must not keep the store from opening.
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            for entry in json.loads(job["state_json"])["waiting_for"]:
                due = entry["kind"] == "feedback" and entry.get("expires_at")
                due_at = datetime.fromisoformat(due.replace("Z", "+00:00")).timestamp() if due else None
                transaction.execute(
                    "INSERT INTO waits (state_id, key, kind, due_at) VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
                    (job["state_id"], entry["request_id"], entry["kind"], due_at),
                )
