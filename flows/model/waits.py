"""What a job can wait for. To add a kind of wait, add it to `WaitKind` and `KINDS`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from crewledger.flows.model import gateway_json
from crewledger.flows.model.phases import Waiting

WaitKind = Literal["approval", "feedback", "signal", "timer", "jobs", "retry"]


class Kind(NamedTuple):
    #: The phase of a job that waits for it.
    phase: Waiting
    #: The detail that says when the wait is settled with None, if nothing has settled it before.
    due_detail: str | None = None
    #: Whether settling it finishes the journal record that has its key as `ref`, so that replay gets the same result.
    journaled: bool = True
    #: Whether a job that has left memory goes on as soon as this is settled, even if it has other waits.
    urgent: bool = False


#: A job with waits of several kinds has the phase of the first.
KINDS: Mapping[WaitKind, Kind] = {
    # The ledger keeps an approval's outcome and notices its expiry. An approval can expire unspent, hence urgent.
    "approval": Kind("awaiting_approval", journaled=False, urgent=True),
    "feedback": Kind("awaiting_feedback", due_detail="expires_at"),
    "signal": Kind("waiting", due_detail="due_at", urgent=True),
    "timer": Kind("waiting", due_detail="due_at", urgent=True),
    "jobs": Kind("waiting", due_detail="due_at", journaled=False, urgent=True),
    "retry": Kind("waiting", due_detail="due_at", journaled=False, urgent=True),
}
BY_PEOPLE: tuple[WaitKind, ...] = ("approval", "feedback")


@dataclass(frozen=True)
class Wait:
    kind: WaitKind
    #: Unique within the job. Callers know it as `request_id`.
    key: str
    due_at: float | None = None
    #: The JSON value that it was settled with.
    result: Any = None
    #: What else the job view shows of it, such as the text of a question.
    details: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, kind: WaitKind, request_id: str, **details: Any) -> Wait:
        details = gateway_json.coerce(details)
        due = details.get(KINDS[kind].due_detail or "")
        due_at = datetime.fromisoformat(due.replace("Z", "+00:00")).timestamp() if due else None
        return cls(kind, request_id, due_at, details=details)

    def view(self) -> dict[str, Any]:
        """Its entry in a job's `waiting_for`."""
        return {"kind": self.kind, "request_id": self.key, **self.details}


def _from_view(entry: Any) -> Wait:
    try:
        return entry if isinstance(entry, Wait) else Wait.of(**entry)
    except (KeyError, TypeError) as error:
        raise ValueError("not a wait") from error


#: A wait in a job's state, where it is stored as its view.
ListedWait = Annotated[Wait, PlainValidator(_from_view), PlainSerializer(Wait.view), WithJsonSchema({"type": "object"})]


def phase_of(waits: Iterable[Wait]) -> Waiting:
    kinds = {wait.kind for wait in waits}
    return next(kind.phase for name, kind in KINDS.items() if name in kinds)


def keys_of(waits: Iterable[Wait]) -> set[str]:
    return {wait.key for wait in waits}


def distinct(waits: Iterable[Wait]) -> list[Wait]:
    """Calls that share a business key share one approval, which is listed once."""
    return list({wait.key: wait for wait in waits}.values())
