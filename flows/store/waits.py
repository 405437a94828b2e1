"""A job that waits for people: how its waits are listed, and how it goes on when one is settled.

Each entry of `waiting_for` has a `kind` ("approval" or "feedback") and a `request_id`. `waiter.py` puts them there.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pydantic import TypeAdapter

from crewledger.flows.model import gateway_json
from crewledger.flows.model.job import Event, JobState, Phase
from crewledger.flows.output import MAX_EVENT_BYTES
from crewledger.flows.store.pauses import is_paused
from crewledger.flows.store.records import allow_repeat_of_format_1
from crewledger.receipts.db.database import Transaction

WAITING = ("awaiting_approval", "awaiting_feedback")
#: How many jobs a `Runtime` keeps waiting in memory, unless it is told otherwise.
MAX_HELD_JOBS = 100

_MOMENT = TypeAdapter(datetime)


def phase_of(waiting_for: Sequence[dict[str, Any]]) -> Phase:
    return "awaiting_approval" if any(entry["kind"] == "approval" for entry in waiting_for) else "awaiting_feedback"


def announcement(job: JobState) -> Event:
    """The event of a job that has been set aside. What would not fit its frame is left to the job view."""
    entries = job.waiting_for
    if gateway_json.size(entries) > MAX_EVENT_BYTES:
        entries = [{name: entry[name] for name in ("kind", "request_id")} for entry in entries]
    return Event(job.phase, {"status": job.status, "waiting_for": entries})


def expiries(job: JobState) -> dict[str, float]:
    """When each question that has a timeout is to go on without an answer, by request id."""
    timed = (entry for entry in job.waiting_for if entry["kind"] == "feedback" and entry.get("expires_at"))
    return {entry["request_id"]: _MOMENT.validate_python(entry["expires_at"]).timestamp() for entry in timed}


def answer_due(job: JobState) -> float | None:
    return min(expiries(job).values(), default=None)


def entry_for(job: JobState, request_id: str) -> dict[str, Any] | None:
    return next((entry for entry in job.waiting_for if entry["request_id"] == request_id), None)


def request_ids(job: JobState) -> list[str]:
    return [entry["request_id"] for entry in job.waiting_for]


def answer_event(job: JobState, entry: dict[str, Any]) -> Event:
    return Event("answered", {"status": job.status, "kind": entry["kind"], "request_id": entry["request_id"]})


def release(job: JobState, transaction: Transaction, request_id: str, *, at_once: bool = False) -> list[Event] | None:
    """A transition for `States.change`: strike one wait off, and let the job go on if it can.

    A held job goes on with each answer. One that has left memory goes on with its last, or with this one if `at_once`.
    """
    if not (entry := entry_for(job, request_id)):
        return None
    job.waiting_for = [other for other in job.waiting_for if other is not entry]
    events = [answer_event(job, entry)]
    if job.phase not in WAITING:
        return events
    if job.held:
        wake(job, transaction)
    elif job.waiting_for and not at_once:
        job.phase = phase_of(job.waiting_for)
    else:
        events += take_up(job, transaction)
    return events


def wake(job: JobState, transaction: Transaction) -> None:
    """Give a job back to its owner. While its crew is paused it is queued instead, and still has that owner."""
    if is_paused(transaction, job.crew_id):
        job.phase = "queued"
    else:
        job.wake()


def take_up(job: JobState, transaction: Transaction) -> list[Event]:
    """Let a job that has left memory go on. Its next attempt lists again the waits that it still reaches."""
    job.waiting_for = []
    if job.owner:
        wake(job, transaction)
        return []
    job.phase = "queued"
    # Format 1 has no record of contact, and its rule was that code which was left in order to wait is entered again.
    allow_repeat_of_format_1(transaction, job.id)
    return [Event("queued", {"status": job.status, "operation": job.operation})]
