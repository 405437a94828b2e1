"""The journal and the ledger as an operator reads them. Unlike a job view, these hold arguments and exception text."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from pydantic import BaseModel

from crewledger.flows.engine.contact.facts import contact_of, needs_remedy, remedy
from crewledger.flows.engine.memory import display
from crewledger.flows.model import gateway_json
from crewledger.flows.model.views import moment
from crewledger.flows.store.records import Record, enclosing
from crewledger.receipts import codec


class TimelineError(BaseModel):
    type: str
    text: str = ""
    traceback: str = ""


class TimelineEntry(BaseModel):
    #: Names the row within its job.
    id: int
    kind: str
    name: str
    #: How many entries enclose this one. Each follows the one that encloses it.
    depth: int
    #: "started" is in flight or was interrupted; "superseded" was tried again.
    status: str
    attempt: int
    started_at: datetime | None
    seconds: float | None
    #: Whether a later attempt, or a fork, used this record in place of doing the work.
    replayed: bool
    #: Whether an effect's result came from its receipt or from `reconcile`.
    recovered: bool
    #: The operation id of an effect, the `task_id` of a task, or the `call_id` of a model call.
    ref: str | None
    receipt_id: str | None
    usage: dict[str, int]
    arguments: Any
    result: Any
    error: TimelineError | None
    #: What its own code did to the outside world, such as "POST api.trello.com": the first thing that was not safe.
    contact: str | None = None
    #: For unfinished work that a crash would stop the job over, what would let it go on by itself.
    remedy: str | None = None


def timeline(records: list[Record]) -> list[TimelineEntry]:
    first: dict[str, int] = {}
    for record in records:
        first.setdefault(record.key, record.began)
    skipped = {record.key for record in records if record.replays}
    hidden = {record.key for record in records if is_hidden(record)}

    def place(record: Record) -> list[int]:
        return [
            *(first.get(key, 0) for key in reversed(list(enclosing(record.key)))),
            first[record.key],
            0,
            record.began,
        ]

    return [
        TimelineEntry(
            id=record.began,
            kind=kind_of(record),
            name=record.name,
            depth=sum(key not in hidden for key in enclosing(record.key)),
            status=record.status,
            attempt=record.attempt,
            started_at=moment(record.started_at),
            seconds=record.finished_at and record.finished_at - record.started_at,
            replayed=was_replayed(record, skipped),
            recovered=record.body.get("recovered", False),
            ref=record.ref,
            receipt_id=record.body.get("receipt_id"),
            usage=record.body.get("usage", {}),
            arguments=_readable(record.body.get("arguments")),
            result=_readable(record.body.get("result")),
            error=gateway_json.coerce(record.body.get("error")),
            contact=str(contact) if (contact := contact_of(record)) else None,
            remedy=remedy(record) if needs_remedy(record) and "undoes" not in record.body else None,
        )
        for record in sorted(records, key=place)
        if record.key not in hidden
    ]


def kind_of(record: Record) -> str:
    return "undo" if "undoes" in record.body else record.kind


def is_hidden(record: Record) -> bool:
    """CrewAI's wrapping of each try at an answer tells a reader nothing, nor does its id for the run."""
    return record.kind == "answer" or (record.kind, record.name) == ("memo", "execution id")


def was_replayed(record: Record, skipped: set[str]) -> bool:
    """Whether a fork inherited the record, or a later attempt skipped it or a call around it."""
    return record.finished and (not record.attempt or not skipped.isdisjoint((record.key, *enclosing(record.key))))


def flow_state(records: list[Record]) -> Any:
    """The state of the user's Flow after its last recorded step, as plain JSON. None for a crew."""
    flow = next((record for record in records if not record.scope and "opening" in record.body), None)
    if flow is None:
        return None
    steps = [record for record in records if record.scope == flow.key and record.kind == "step" and record.finished]
    return gateway_json.coerce(display.state_after(flow, steps))


def _readable(tree: codec.Tree) -> Any:
    return gateway_json.coerce(codec.plain(tree))
