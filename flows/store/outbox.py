"""The outbox: an entry each time that a job ends or begins to wait, for telling other systems.

An entry is written in the transaction of its transition, without a number: taking one there would make the commits of
all jobs wait for each other. Readers number the committed entries, one reader at a time. So the numbers have no gaps,
no entry ever appears behind a cursor, and each job's entries are in order.
"""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.phases import WAITING
from crewledger.flows.model.views import moment
from crewledger.receipts.db.database import Database, Transaction

_UNNUMBERED = "SELECT id FROM outbox WHERE sequence IS NULL ORDER BY id LIMIT ?"


class OutboxEntry(NamedTuple):
    #: Counted from 1.
    sequence: int
    #: "job." and one of completed, failed, cancelled, needs_review and waiting.
    type: str
    time: datetime
    action_id: str
    crew_id: str
    #: The job view at that time, without the output. None once the job has been pruned, erased or archived.
    job: dict[str, Any] | None


def note_transition(transaction: Transaction, job: JobState, events: Sequence[Event]) -> None:
    """Add an entry if the job's new events announce an ending or a wait."""
    name = job.phase if job.phase in WAITING else job.status
    if name == "running" or not any(event.name == name for event in events):
        return
    kind = "waiting" if job.phase in WAITING else job.phase if job.phase == "needs_review" else job.status
    transaction.execute(
        "INSERT INTO outbox (state_id, type, time, job_json) VALUES (?, ?, ?, ?)",
        (job.id, f"job.{kind}", time.time(), job.view().model_dump_json(exclude={"output"})),
    )


def forget_content(transaction: Transaction, state_id: str) -> None:
    """The entries themselves stay, as the job's id and outcome do, so the numbers keep having no gaps."""
    transaction.execute("UPDATE outbox SET job_json = NULL WHERE state_id = ?", [state_id])


def read_outbox(database: Database, after: int = 0, limit: int = 100) -> list[OutboxEntry]:
    def number(transaction: Transaction) -> None:
        [last] = transaction.execute("SELECT COALESCE(MAX(sequence), 0) AS sequence FROM outbox").fetchall()
        rows = enumerate(transaction.execute(_UNNUMBERED, [limit]).fetchall(), last["sequence"] + 1)
        transaction.executemany("UPDATE outbox SET sequence = ? WHERE id = ?", [(n, row["id"]) for n, row in rows])

    if database.read(_UNNUMBERED, [1]):
        database.write(number, lock_key="outbox")
    rows = database.read(
        "SELECT outbox.*, action_id, crew_id FROM outbox JOIN jobs USING (state_id) "
        "WHERE sequence > ? ORDER BY sequence LIMIT ?",
        (after, limit),
    )
    return [
        OutboxEntry(
            row["sequence"],
            row["type"],
            moment(row["time"]),
            row["action_id"],
            row["crew_id"],
            json.loads(row["job_json"] or "null"),
        )
        for row in rows
    ]
