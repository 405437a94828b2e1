"""Who did what, and when. Each database has the table, so that an entry is written with the change that it describes.

Entries hold names and ids and never content, so nothing needs to change or delete one, and the database refuses to.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass

from crewledger.receipts.db.database import Database, Transaction, ordered_id, where


@dataclass(frozen=True)
class AuditEntry:
    entry_id: str
    time: float
    actor: str
    #: A verb in the past tense, such as "started" or "erased".
    action: str
    action_id: str | None
    crew_id: str | None
    #: The receipt, approval, token or source job that it concerns.
    subject: str | None


def record(
    transaction: Transaction,
    actor: str,
    action: str,
    *,
    action_id: str | None = None,
    crew_id: str | None = None,
    subject: str | None = None,
) -> None:
    """Add an entry. Find the actor before the transaction, which may run on another thread."""
    transaction.execute(
        "INSERT INTO audit (entry_id, time, actor, action, action_id, crew_id, subject) VALUES (?, ?, ?, ?, ?, ?, ?)",
        (ordered_id(), time.time(), actor, action, action_id, crew_id, subject),
    )


def entries(
    databases: Iterable[Database],
    *,
    action_id: str | None = None,
    crews: tuple[str, ...] | None = None,
    before: str | None = None,
    limit: int = 50,
) -> list[AuditEntry]:
    """The entries of all the databases, newest first; `before` is the last entry id of the previous page."""
    clause, values = where({"action_id = ?": action_id, "crew_id IN ?": crews, "entry_id < ?": before})
    sql = f"SELECT * FROM audit {clause} ORDER BY entry_id DESC LIMIT ?"
    found = [AuditEntry(**dict(row)) for database in databases for row in database.read(sql, [*values, limit])]
    return sorted(found, key=lambda entry: entry.entry_id, reverse=True)[:limit]
