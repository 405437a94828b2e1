"""Counts the contact of plain code that is hardly safe to make twice: appending to a file, posting, sending mail."""

from __future__ import annotations

from crewledger.flows.engine.contact import callers, noting
from crewledger.flows.engine.contact.facts import Contact
from crewledger.flows.engine.scopes.scope import Scope, current_scope
from crewledger.flows.store.records import PLAIN_CODE, Record
from crewledger.flows.testing.observed_effects import count

_EACH_TIME = ("POST ", "PATCH ", "append to ")


def watch() -> None:
    """For the rest of this process's life."""
    spoke: set[Scope] = set()

    def notice(scope: Scope, contact: Contact) -> None:
        owner = noting.owner_of(scope)
        if owner is None or owner.kind in ("effect", "read"):
            return
        # Bytes on a socket come in any number of pieces, and may be the body of a request that has been judged.
        if contact.target.startswith(_EACH_TIME) or (contact.kind == "socket" and owner not in spoke):
            count(contact.target)
        if contact.kind in ("request", "socket"):
            spoke.add(owner)

    noting.observers.append(notice)


def plain_code_at_work() -> Record | None:
    """The step or callback whose own code led to this call, if one did."""
    scope = current_scope.get()
    if scope and scope.kind in PLAIN_CODE and not scope.unrecorded and callers.caller() != "housekeeping":
        return scope.record
    return None
