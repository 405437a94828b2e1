"""A job that waits for people: how its waits are listed, and how it gets back into the queue.

Each entry of `waiting_for` has a `kind` ("approval" or "feedback") and a `request_id`. A call parks its job with
`scope.abort(Halt("parked", phase_of([entry]), waiting_for=[entry]))`; `Control.stop` merges calls that do so at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from crewledger.flows import wire
from crewledger.flows.job import Event, JobState, Phase
from crewledger.flows.output import MAX_EVENT_BYTES
from crewledger.receipts.db.database import Transaction

WAITING = ("awaiting_approval", "awaiting_feedback")


def phase_of(waiting_for: Sequence[dict[str, Any]]) -> Phase:
    return "awaiting_approval" if any(entry["kind"] == "approval" for entry in waiting_for) else "awaiting_feedback"


def announcement(job: JobState) -> Event:
    """The event of a job that has been set aside. What would not fit its frame is left to the job view."""
    entries = job.waiting_for
    if wire.size(entries) > MAX_EVENT_BYTES:
        entries = [{name: entry[name] for name in ("kind", "request_id")} for entry in entries]
    return Event(job.phase, {"status": job.status, "waiting_for": entries})


def expiries(job: JobState) -> dict[str, float]:
    """When each question that has a timeout is to go on without an answer, by request id."""
    timed = (entry for entry in job.waiting_for if entry["kind"] == "feedback" and entry.get("expires_at"))
    return {entry["request_id"]: datetime.fromisoformat(entry["expires_at"]).timestamp() for entry in timed}


def answer_due(job: JobState) -> float | None:
    return min(expiries(job).values(), default=None)


def entry_for(job: JobState, request_id: str) -> dict[str, Any] | None:
    return next((entry for entry in job.waiting_for if entry["request_id"] == request_id), None)


def release(job: JobState, transaction: Transaction, request_id: str, *, at_once: bool = False) -> list[Event] | None:
    """A transition for `States.change`: strike one wait off, and queue the job when that was its last.

    With `at_once` the other waits are dropped; the job's next attempt lists again those that it still reaches.
    """
    if job.phase not in WAITING or not (entry := entry_for(job, request_id)):
        return None
    job.waiting_for = [] if at_once else [other for other in job.waiting_for if other is not entry]
    job.phase = phase_of(job.waiting_for) if job.waiting_for else "queued"
    events = [Event("answered", {"status": job.status, "kind": entry["kind"], "request_id": request_id})]
    if job.phase != "queued":
        return events
    # This is an explicit resume: the code that was left in order to wait may be entered again, even after a crash.
    transaction.execute("UPDATE journal SET repeatable = 1 WHERE state_id = ? AND status = 'started'", [job.id])
    return [*events, Event("queued", {"status": job.status, "operation": job.operation})]
