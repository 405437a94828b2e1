"""What a record holds about contact, and what follows from that."""

from __future__ import annotations

from typing import Literal, NamedTuple

from crewledger.flows.engine.call_policy import CallPolicy
from crewledger.flows.engine.journal.index import Journal
from crewledger.flows.store.records import Record

#: The call_policy of a tool of which nothing was declared.
UNDECLARED = CallPolicy("effect")
_RECOVERABLE = "@effect(reconcile=...) or @effect(idempotent=True)"
TOOL_REMEDIES = f"declare it @read_only if it changes nothing, or else {_RECOVERABLE}"


class Contact(NamedTuple):
    kind: Literal["request", "socket", "file", "program", "database", "thread", "read", "left", "unknown"]
    #: Such as "POST api.trello.com". Never a URL's path or query, a body, a statement or a command line.
    target: str
    #: Whether doing it twice leaves the world as doing it once does, like a GET or the rewriting of a whole file.
    safe: bool = False

    def __str__(self) -> str:
        return f"cannot tell: {self.target}" if self.kind == "unknown" else self.target


def contact_of(record: Record) -> Contact | None:
    stored = record.body.get("contact")
    return Contact(**stored) if stored else None


def may_have_changed_world(journal: Journal, record: Record) -> bool:
    """Whether a call, or any call inside it, did more than make safe contact. A declared effect always has."""
    contact = contact_of(record)
    if record.format == 1 or (contact and not contact.safe):
        return True
    if record.kind == "effect" and not record.body.get("undeclared"):
        return True
    if record.kind == "wait":
        # It has started child jobs.
        return bool(record.body.get("happened"))
    inside = list(journal.children.get(record.key, {}).values())
    return any(may_have_changed_world(journal, call) for call in inside if call.kind != "read")


def needs_remedy(record: Record) -> bool:
    cut_short = (
        record.status in ("started", "superseded") and "error" not in record.body and "result" not in record.body
    )
    return cut_short and record.format > 1 and (not record.repeatable or bool(record.body.get("undeclared")))


def remedy(record: Record) -> str:
    """The one line that would let this work go on by itself after a crash."""
    contact = contact_of(record)
    if record.kind == "effect" and (contact is None or contact.safe) and record.body.get("undeclared"):
        return TOOL_REMEDIES
    if record.kind == "effect":
        return f"declare it {_RECOVERABLE}"
    if contact and contact.kind == "read":
        return "do that reading in a @read_only function or in an earlier step"
    if contact and contact.kind == "left":
        return "wait for that work before returning"
    if contact and contact.safe:
        return "if that may be done again, mark the function that does it @resumable"
    return "move that into an @effect, or mark the function that does it @resumable if it may be done again"
