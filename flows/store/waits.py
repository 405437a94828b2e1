"""The `waits` table, and the one way to settle a wait.

A wait's row is written with the state that first lists it. Settling it stores the result in that row, where the call
that waits reads it.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from crewledger.flows.model import gateway_json
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.phases import WAITING
from crewledger.flows.model.waits import BY_PEOPLE, KINDS, Wait, WaitKind, keys_of, phase_of
from crewledger.flows.store import signals
from crewledger.flows.store.queue import may_execute
from crewledger.flows.store.records import allow_repeat_of_format_1, finish_waiting_record
from crewledger.receipts.db.database import Database, Row, Transaction


def _early_answer(transaction: Transaction, job: JobState, wait: Wait) -> Any:
    sql = "SELECT result_json FROM waits WHERE state_id = ? AND key = ?"
    row = transaction.execute(sql, (job.id, f"answer to {wait.key}")).fetchone()
    return json.loads(row["result_json"]) if row else None


#: For the kinds of wait whose result may be in the store before the wait is: how to take it. None means not yet.
#: Whoever stores such a result calls `settle_ready`, which is also called whenever a job lists a new wait.
SOURCES: Mapping[WaitKind, Callable[[Transaction, JobState, Wait], Any]] = {
    "signal": signals.take,
    "feedback": _early_answer,
}


def save_open(transaction: Transaction, job: JobState, listed_before: Collection[str] = ()) -> None:
    """Make the job's unsettled rows match the waits that its state lists."""
    listed = keys_of(job.waiting_for)
    if dropped := [(job.id, key) for key in listed_before if key not in listed]:
        transaction.executemany("DELETE FROM waits WHERE state_id = ? AND key = ? AND settled_at IS NULL", dropped)
    if added := [(job.id, w.key, w.kind, w.due_at) for w in job.waiting_for if w.key not in listed_before]:
        transaction.executemany(
            "INSERT INTO waits (state_id, key, kind, due_at) VALUES (?, ?, ?, ?) ON CONFLICT (state_id, key) "
            "DO UPDATE SET due_at = excluded.due_at, settled_at = NULL, result_json = NULL",
            added,
        )


def settle(job: JobState, transaction: Transaction, key: str, result: Any) -> list[Event] | None:
    """For `States.change`: store the result and let the job go on if it can. None if it does not wait for this.

    A held job goes on with each result. One that has left memory first waits for the answers to its other questions.
    """
    if not (wait := job.wait(key)):
        return None
    transaction.execute(
        "UPDATE waits SET settled_at = ?, result_json = ? WHERE state_id = ? AND key = ?",
        (time.time(), gateway_json.dumps(result), job.id, key),
    )
    if KINDS[wait.kind].journaled:
        finish_waiting_record(transaction, job.id, key, result)
    job.waiting_for = [other for other in job.waiting_for if other is not wait]
    events = [job.answered_event(wait)]
    if job.phase not in WAITING:
        return events
    if job.held:
        wake(job, transaction)
    elif not KINDS[wait.kind].urgent and job.waiting_for and all(w.kind in BY_PEOPLE for w in job.waiting_for):
        job.move(phase_of(job.waiting_for))
    else:
        events += stop_waiting(job, transaction)
    return events


def settle_ready(job: JobState, transaction: Transaction) -> list[Event] | None:
    """For `States.change`: settle each listed wait whose source has a result. None if there is no such wait."""
    events = []
    for wait in list(job.waiting_for):
        source = SOURCES.get(wait.kind)
        if source and job.wait(wait.key) and (result := source(transaction, job, wait)) is not None:
            events += settle(job, transaction, wait.key, result) or []
    return events or None


def keep_answer(transaction: Transaction, job: JobState, key: str, answer: Any) -> Any:
    """Keep an answer until replay lists its question again. Returns the one that is kept, which is the first."""
    sql = "SELECT result_json FROM waits WHERE state_id = ? AND key = ? AND settled_at IS NOT NULL"
    if settled := transaction.execute(sql, (job.id, key)).fetchone():
        return json.loads(settled["result_json"])
    transaction.execute(
        "INSERT INTO waits (state_id, key, kind, settled_at, result_json) VALUES (?, ?, 'feedback', ?, ?) "
        "ON CONFLICT (state_id, key) DO NOTHING",
        (job.id, f"answer to {key}", time.time(), gateway_json.dumps(answer)),
    )
    return _early_answer(transaction, job, Wait("feedback", key))


def may_be_ready(job: JobState, listed_before: Collection[str] = ()) -> bool:
    return any(wait.kind in SOURCES and wait.key not in listed_before for wait in job.waiting_for)


def wake(job: JobState, transaction: Transaction) -> None:
    """Give a job back to its owner. While a pause or a limit holds it, it is queued instead and keeps that owner."""
    if may_execute(transaction, job, job.concurrency_limits):
        job.wake()
    else:
        job.move("queued")


def stop_waiting(job: JobState, transaction: Transaction) -> list[Event]:
    """Let a job that has left memory go on. Its next attempt lists again the waits that it still reaches."""
    job.waiting_for = []
    if job.owner:
        wake(job, transaction)
        return []
    job.move("queued")
    if not job.attempt:
        # It has waited for its `start_at`.
        job.start_clock()
    # Format 1 has no record of contact, and its rule was that code which was left in order to wait is entered again.
    allow_repeat_of_format_1(transaction, job.id)
    return [job.queued_event()]


def read_settled(database: Database, state_id: str, key: str) -> Wait | None:
    sql = "SELECT * FROM waits WHERE state_id = ? AND key = ? AND settled_at IS NOT NULL"
    rows = database.read(sql, (state_id, key))
    return next((Wait(row["kind"], key, row["due_at"], json.loads(row["result_json"])) for row in rows), None)


def save_comment(transaction: Transaction, state_id: str, key: str, comment: str) -> None:
    sql = "UPDATE waits SET comment_json = ? WHERE state_id = ? AND key = ?"
    transaction.execute(sql, (gateway_json.dumps(comment), state_id, key))


def read_comments(database: Database, state_id: str) -> list[Row]:
    """Each with the `key`, `began` and `attempt` of its question's record."""
    return database.read(
        "SELECT journal.key, began, attempt, settled_at, comment_json FROM waits JOIN journal USING (state_id) "
        "WHERE state_id = ? AND comment_json IS NOT NULL AND ref = waits.key AND status = 'returned'",
        [state_id],
    )


def jobs_with_due_waits(database: Database) -> list[str]:
    """The longest overdue, and only so many that settling them does not keep the caller from starting jobs."""
    sql = (
        "SELECT action_id FROM waits JOIN jobs USING (state_id) WHERE due_at <= ? AND settled_at IS NULL "
        "ORDER BY due_at LIMIT 1000"
    )
    return list(dict.fromkeys(row["action_id"] for row in database.read(sql, [time.time()])))


def has_waited_unattended(database: Database, state_id: str) -> bool:
    """Whether the job has had a wait that needs no person to end it, or a question that timed out."""
    sql = (
        "SELECT 1 FROM waits WHERE state_id = ? AND kind <> 'approval' "
        "AND (kind <> 'feedback' OR result_json = 'null') LIMIT 1"
    )
    return bool(database.read(sql, [state_id]))
