"""Fill the columns that jobs are filtered by. This reads plain JSON, so that it outlasts today's classes."""

import json
from contextlib import suppress

from crewledger.receipts.db.database import Transaction

_PAGE = (
    "SELECT flow_uuid, COALESCE(brief_json, state_json) AS state_json FROM flow_states "
    "WHERE flow_uuid > ? ORDER BY flow_uuid LIMIT 1000"
)


def migrate(transaction: Transaction) -> None:
    after = ""
    while page := transaction.execute(_PAGE, [after]).fetchall():
        after, rows = page[-1]["flow_uuid"], []
        for row in page:
            # A damaged state is reported when that job is read, and must not keep the store from opening.
            with suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
                job = json.loads(row["state_json"])
                ended = int(job["finished_at"] * 1000) if job["finished_at"] else None
                failure_class = str(job["error"]["failure_class"]) if job["status"] == "failed" else None
                cost = None if job.get("has_unknown_cost") else float(job.get("cost", 0))
                rows.append((int(job["created_at"] * 1000), ended, failure_class, cost, row["flow_uuid"]))
        transaction.executemany(
            "UPDATE jobs SET created_ms = ?, ended_ms = ?, failure_class = ?, cost = ? WHERE state_id = ?", rows
        )
