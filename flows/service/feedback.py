"""Answering a job's question. The answer enters the journal in the transaction that releases the job."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from crewledger.flows.model import gateway_json
from crewledger.flows.model.errors import Conflict, InvalidRequest, TooLarge, UnknownId
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.principal import SYSTEM, current_actor
from crewledger.flows.model.request import checked_id
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.store import index, waits
from crewledger.flows.store.records import Record, write_records
from crewledger.receipts import StoreError, audit
from crewledger.receipts.db.database import Transaction

MAX_FEEDBACK_BYTES = 1024 * 1024


def give_feedback(jobs: Jobs, action_id: str, request_id: str | None, feedback: str) -> JobState:
    """Answer a question, or without a `request_id` the only one. The same answer may be sent again."""
    if not isinstance(feedback, str):
        raise InvalidRequest(f"feedback must be text, not a {type(feedback).__name__}")
    gateway_json.require_json(feedback, "feedback")
    if len(feedback.encode()) > MAX_FEEDBACK_BYTES:
        raise TooLarge(f"feedback is over the limit of {MAX_FEEDBACK_BYTES} bytes")
    job = jobs.states.get(action_id, to_continue=True)
    if request_id is None:
        request_id = only_question(job.view().model_dump(exclude={"output"}))
    request_id = checked_id(request_id, "request_id").strip()
    if (entry := waits.entry_for(job, request_id)) and entry["kind"] != "feedback":
        raise Conflict(f"request {request_id!r} needs an approval, which feedback cannot give")
    if entry and not feedback.strip() and entry.get("options") and not entry.get("default"):
        raise InvalidRequest(f"empty feedback would pick a route by accident; say one of {', '.join(entry['options'])}")
    if entry:
        job = _settle(jobs, job, request_id, feedback)
    question = _question(jobs.records(job), job, request_id)
    if not question.finished:
        raise _not_waiting(action_id, job.phase)
    if question.body["result"] != feedback:
        raise Conflict(f"request {request_id!r} has already been settled with another answer")
    return job


def expire_questions(jobs: Jobs) -> list[str]:
    """Give None to each `Flow.ask` whose timeout has passed. Returns the action ids of those jobs."""
    now = time.time()
    due = index.with_answer_due(jobs.database, now)
    for action_id in due:
        # One job that cannot be read must not hold up the others.
        with suppress(StoreError, UnknownId):
            job = jobs.states.get(action_id)
            for request_id, expiry in waits.expiries(job).items():
                if expiry <= now:
                    _settle(jobs, job, request_id, None)
    return due


def _settle(jobs: Jobs, seen: JobState, request_id: str, answer: str | None) -> JobState:
    """Record the answer and release the job, unless it has stopped waiting for this one."""

    def settle(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
        if job.fence != seen.fence or job.overdue():
            return None
        if (events := waits.release(job, transaction, request_id)) is not None:
            write_records(transaction, [question.row(job.id)])
            actor = SYSTEM if answer is None else current_actor()
            audit.record(
                transaction, actor, "answered", action_id=job.action_id, crew_id=job.crew_id, subject=request_id
            )
        return events

    records = jobs.records(seen)
    question = _question(records, seen, request_id)
    question.status, question.finished_at, question.body["result"] = "returned", time.time(), answer
    question.ended = 1 + max(max(record.began, record.ended or 0) for record in records)
    job = jobs.states.change(seen.action_id, "feedback", settle)
    return jobs.after_answer(job) if seen.phase in waits.WAITING else job


def only_question(view: dict[str, Any]) -> str:
    """The request id of the one question in a job view."""
    request_ids = [str(entry["request_id"]) for entry in view["waiting_for"] if entry["kind"] == "feedback"]
    if not request_ids:
        raise _not_waiting(view["action_id"], view["phase"])
    if len(request_ids) > 1:
        raise InvalidRequest(f"job {view['action_id']!r} has several questions; name one of {', '.join(request_ids)}")
    return request_ids[0]


def _not_waiting(action_id: str, phase: str) -> Conflict:
    return Conflict(f"job {action_id!r} is not waiting for this feedback; its phase is {phase}")


def _question(records: list[Record], job: JobState, request_id: str) -> Record:
    for record in records:
        if record.kind == "feedback" and record.ref == request_id and record.status != "superseded":
            return record
    raise UnknownId(f"job {job.action_id!r} has asked for no feedback with the request id {request_id!r}")
