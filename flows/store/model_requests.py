"""The model requests of the last minute, which all processes count in one table.

A provider counts a request when it arrives, which is some time after it was let go here. So a request counts for a
minute from its answer, or from `_ARRIVAL_SECONDS` after it was let go if the answer takes longer.
"""

from __future__ import annotations

import time
from collections.abc import Mapping

from crewledger.flows.store.queue import Read
from crewledger.receipts.db.database import Database, Transaction

WINDOW_SECONDS = 60.0
_ARRIVAL_SECONDS = 5.0
_LOCK_KEY = "model requests"


def reserve(database: Database, limits: Mapping[str, int], request_id: str) -> float:
    """Count a request in every bucket and return 0, or in none and return the seconds until all may have room."""

    def write(transaction: Transaction) -> float:
        if seconds := seconds_to_wait(lambda sql, values: transaction.execute(sql, values).fetchall(), limits):
            return seconds
        transaction.execute("DELETE FROM model_requests WHERE expires_at <= ?", [now := time.time()])
        rows = [(bucket, request_id, now + _ARRIVAL_SECONDS + WINDOW_SECONDS) for bucket in limits]
        transaction.executemany("INSERT INTO model_requests VALUES (?, ?, ?)", rows)
        return 0.0

    return seconds_to_wait(database.read, limits) or database.write(write, lock_key=_LOCK_KEY)


def note_answer(database: Database, limits: Mapping[str, int], request_id: str) -> None:
    expires_at = time.time() + WINDOW_SECONDS
    sql = "UPDATE model_requests SET expires_at = ? WHERE bucket = ? AND request_id = ? AND expires_at > ?"
    rows = [(expires_at, bucket, request_id, expires_at) for bucket in limits]
    database.write(lambda transaction: transaction.executemany(sql, rows), lock_key=_LOCK_KEY)


def seconds_to_wait(read: Read, limits: Mapping[str, int]) -> float:
    sql = "SELECT expires_at FROM model_requests WHERE bucket = ? ORDER BY expires_at DESC LIMIT 1 OFFSET ?"
    ends = [row["expires_at"] for bucket, limit in limits.items() for row in read(sql, (bucket, limit - 1))]
    return max(0.0, float(max(ends, default=0)) - time.time())
