"""Answering a job's question, which is a wait of the kind "feedback"."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Any

from crewledger.flows.model import gateway_json
from crewledger.flows.model.errors import Conflict, InvalidRequest, TooLarge, UnknownId
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.phases import WAITING
from crewledger.flows.model.request import checked_id, require_text
from crewledger.flows.service import recovery
from crewledger.flows.store import waits
from crewledger.flows.store.records import Record
from crewledger.flows.store.stores import Stores, audit_entry
from crewledger.receipts import codec
from crewledger.receipts.db.database import Transaction

MAX_FEEDBACK_BYTES = 1024 * 1024


def give_feedback(
    stores: Stores,
    action_id: str,
    request_id: str | None,
    feedback: str | None,
    also: Callable[[Transaction], None] | None = None,
    *,
    option: str | None = None,
) -> JobState:
    """Answer a question, or without a `request_id` the only one. The same answer may be sent again.

    An `option` picks one of the question's routes, and `feedback` is then a comment on that choice.
    """
    if feedback is None and option is None:
        raise InvalidRequest("give feedback as text, an option, or both")
    feedback = "" if feedback is None else feedback
    if option is not None:
        gateway_json.require_json(require_text(option, "option"), "option")
    gateway_json.require_json(require_text(feedback, "feedback"), "feedback")
    if len(feedback.encode()) > MAX_FEEDBACK_BYTES:
        raise TooLarge(f"feedback is over the limit of {MAX_FEEDBACK_BYTES} bytes")
    job = stores.states.get(action_id, to_continue=True)
    if request_id is None:
        request_id = only_question(job.view().model_dump(exclude={"output"}))
    request_id = checked_id(request_id, "request_id").strip()
    if (wait := job.wait(request_id)) and wait.kind != "feedback":
        raise Conflict(f"request {request_id!r} needs an approval, which feedback cannot give")
    answer = feedback if option is None else {"option": option, "feedback": feedback}
    if wait:
        _check_route(wait.details, feedback, option)
        settled = stores.settle_wait(job, request_id, answer, also=also)
        job = recovery.after_wait(stores, settled) if job.phase in WAITING else settled
    records = stores.records(job)
    question = _question(records, job, request_id)
    if not question.finished:
        first_asked = min(record.attempt for record in records if record.ref == request_id)
        is_replaying = job.phase == "queued" or 0 < first_asked < job.attempt
        if is_replaying and time.time() < (question.body.get("expires") or inf):
            _check_route(question.body.get("routes", {}), feedback, option)
            return _answer_during_replay(stores, job, request_id, answer, also)
        raise _not_waiting(action_id, job.phase)
    if codec.decode(question.body["result"]) != answer:
        raise _answered(request_id)
    return job


def _answer_during_replay(
    stores: Stores, seen: JobState, request_id: str, answer: Any, also: Callable[[Transaction], None] | None
) -> JobState:
    """A timer or a signal beside the question has woken the job, which has yet to come to the question again."""
    record, was_waiting = audit_entry("answered", seen, subject=request_id), False

    def keep(job: JobState, transaction: Transaction) -> Sequence[Event]:
        nonlocal was_waiting
        was_waiting = job.phase in WAITING
        if job.compensation or not (job.phase in ("queued", "executing") or job.wait(request_id)):
            raise _not_waiting(job.action_id, job.phase)
        if waits.keep_answer(transaction, job, request_id, answer) != answer:
            raise _answered(request_id)
        record(transaction)
        if also:
            also(transaction)
        return waits.settle_ready(job, transaction) or []

    job = stores.states.change(seen.action_id, "settle_wait", keep)
    return recovery.after_wait(stores, job) if was_waiting else job


def _answered(request_id: str) -> Conflict:
    return Conflict(f"request {request_id!r} has already been settled with another answer")


def only_question(view: dict[str, Any]) -> str:
    """The request id of the one question in a job view."""
    request_ids = [str(entry["request_id"]) for entry in view["waiting_for"] if entry["kind"] == "feedback"]
    if not request_ids:
        raise _not_waiting(view["action_id"], view["phase"])
    if len(request_ids) > 1:
        raise InvalidRequest(f"job {view['action_id']!r} has several questions; name one of {', '.join(request_ids)}")
    return request_ids[0]


def _check_route(routes: Mapping[str, Any], feedback: str, option: str | None) -> None:
    options = routes.get("options") or []
    if option is not None and option not in options:
        offered = f"its options are {', '.join(options)}" if options else "it takes only text"
        raise InvalidRequest(f"the question has no option {option[:100]!r}; {offered}")
    if options and option is None and not feedback.strip() and not routes.get("default"):
        raise InvalidRequest(f"empty feedback would pick a route by accident; say one of {', '.join(options)}")


def _not_waiting(action_id: str, phase: str) -> Conflict:
    return Conflict(f"job {action_id!r} is not waiting for this feedback; its phase is {phase}")


def _question(records: list[Record], job: JobState, request_id: str) -> Record:
    for record in records:
        if record.kind == "feedback" and record.ref == request_id and record.status != "superseded":
            return record
    raise UnknownId(f"job {job.action_id!r} has asked for no feedback with the request id {request_id!r}")
