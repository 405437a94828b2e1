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
from crewledger.flows.store import amp_hooks, deliveries
from crewledger.receipts.db.database import Database, Transaction, where

_UNNUMBERED = "SELECT id FROM outbox WHERE sequence IS NULL ORDER BY id LIMIT ?"
_LAST = "SELECT COALESCE(MAX(sequence), 0) AS sequence FROM outbox"
#: Few enough that numbering a long history holds up no other write.
_NUMBERED_AT_A_TIME = 1000


class OutboxEntry(NamedTuple):
    #: Counted from 1.
    sequence: int
    #: "job." and one of completed, failed, cancelled, needs_review and waiting.
    type: str
    time: datetime
    action_id: str
    state_id: str
    crew_id: str
    #: The job view at that time, without the output. None once the job has been pruned, erased or archived.
    job: dict[str, Any] | None


def note_transition(transaction: Transaction, job: JobState, events: Sequence[Event]) -> None:
    """Add an entry if the job's new events announce an ending or a wait, and queue the job's own webhooks."""
    if job.has_amp_hooks:
        amp_hooks.note_events(transaction, job, events)
    name = job.phase if job.phase in WAITING else job.status
    if name == "running" or not any(event.name == name for event in events):
        return
    kind = "job." + ("waiting" if job.phase in WAITING else job.phase if job.phase == "needs_review" else job.status)
    now = time.time()
    transaction.execute(
        "INSERT INTO outbox (state_id, type, time, job_json) VALUES (?, ?, ?, ?)",
        (job.id, kind, now, job.view().model_dump_json(exclude={"output"})),
    )
    if url := job.options.callback_url:
        delivery = deliveries.new_delivery(job.id, job.action_id, job.crew_id, kind, now, url)
        deliveries.enqueue(transaction, [(delivery, None)])


def forget_content(transaction: Transaction, state_id: str) -> None:
    """The entries themselves stay, as the job's id and outcome do, so the numbers keep having no gaps."""
    transaction.execute("UPDATE outbox SET job_json = NULL WHERE state_id = ?", [state_id])
    deliveries.forget_content(transaction, state_id)
    amp_hooks.forget_content(transaction, state_id)


def number_entries(database: Database) -> tuple[int, bool]:
    """Number the entries that are next. Returns the highest number so far, and whether more may be waiting for one."""

    def number(transaction: Transaction) -> tuple[int, bool]:
        [last] = transaction.execute(_LAST).fetchall()
        rows = transaction.execute(_UNNUMBERED, [_NUMBERED_AT_A_TIME]).fetchall()
        numbered = [(number, row["id"]) for number, row in enumerate(rows, last["sequence"] + 1)]
        transaction.executemany("UPDATE outbox SET sequence = ? WHERE id = ?", numbered)
        return last["sequence"] + len(rows), len(rows) == _NUMBERED_AT_A_TIME

    if database.read(_UNNUMBERED, [1]):
        return database.write(number, lock_key="outbox")
    return database.read(_LAST)[0]["sequence"], False


def read_outbox(database: Database, after: int = 0, limit: int = 100) -> list[OutboxEntry]:
    return read_numbered(database, after, number_entries(database)[0], limit)


def read_numbered(
    database: Database, after: int, upto: int, limit: int, crews: tuple[str, ...] | None = None
) -> list[OutboxEntry]:
    # Appending nothing to the column keeps SQLite from starting at the crews' jobs, which would read them all.
    clause, values = where({"sequence > ?": after, "sequence <= ?": upto, "crew_id || '' IN ?": crews})
    rows = database.read(
        "SELECT outbox.*, action_id, crew_id FROM outbox JOIN jobs USING (state_id) "
        f"{clause} ORDER BY sequence LIMIT ?",
        [*values, limit],
    )
    return [
        OutboxEntry(
            **{name: row[name] for name in ("sequence", "type", "action_id", "state_id", "crew_id")},
            time=moment(row["time"]),
            job=json.loads(row["job_json"] or "null"),
        )
        for row in rows
    ]
