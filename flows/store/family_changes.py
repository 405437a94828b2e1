"""The changes that a parent has yet to act on. Each is noted in its own transaction, so no crash can lose one.

A note is only ever inserted, so children that end side by side do not wait for each other or for their parent.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from crewledger.flows.model.job import Event, JobState
from crewledger.receipts.db.database import Database, Transaction


def note_transition(
    transaction: Transaction, job: JobState, events: Sequence[Event], listed_before: Collection[str] = ()
) -> None:
    """A parent needs to know when a child ends or is resumed, and when it stops or begins to wait for children."""
    if job.parent and events and (job.status != "running" or job.phase == "queued"):
        note(transaction, job.parent, job.action_id)
    begins = any(wait.kind == "jobs" and wait.key not in listed_before for wait in job.waiting_for)
    if begins or (job.children and events and job.phase != "executing"):
        note(transaction, job.action_id)


def note(transaction: Transaction, parent: str, child: str | None = None) -> None:
    transaction.execute("INSERT INTO family_changes (parent, child) VALUES (?, ?)", (parent, child))


def take(transaction: Transaction, parent: str) -> list[str]:
    """Delete a parent's notes, and return the children that they name."""
    rows = transaction.execute("SELECT id, child FROM family_changes WHERE parent = ? ORDER BY id", [parent]).fetchall()
    # By id, since on PostgreSQL another note may have been committed since the read.
    transaction.executemany("DELETE FROM family_changes WHERE id = ?", [(row["id"],) for row in rows])
    return list(dict.fromkeys(row["child"] for row in rows if row["child"]))


def parents(database: Database) -> list[str]:
    return [row["parent"] for row in database.read("SELECT DISTINCT parent FROM family_changes")]
