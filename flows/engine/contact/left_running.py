"""Threads and tasks that outlive the call that started them. Replay skips that call, so it would never start them."""

from __future__ import annotations

import asyncio
from concurrent import futures
from typing import Any
from weakref import WeakKeyDictionary

from crewledger.flows.engine.contact import noting
from crewledger.flows.engine.contact.facts import Contact, contact_of
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.store.records import USER_CODE

Work = futures.Future[Any] | asyncio.Future[Any]

#: A thread that has been told to stop, or has given its last signal, gets this long to end.
_GRACE_SECONDS = 0.1

_running: WeakKeyDictionary[Scope, set[Work]] = WeakKeyDictionary()


def track(scope: Scope, work: Work) -> None:
    if scope.kind in USER_CODE:
        running = _running.setdefault(scope, set())
        running.add(work)
        work.add_done_callback(running.discard)


def note_at_end(scope: Scope) -> None:
    """Call when the user's code in `scope` has ended, and before its record says so."""
    if not (running := _running.get(scope)):
        return
    futures.wait([work for work in list(running) if isinstance(work, futures.Future)], _GRACE_SECONDS)
    if not (left := [work for work in list(running) if not work.done() and not _is_cancelling(work)]):
        return
    note = noting.open_note(scope.run, scope.place(), scope.key)
    contact = Contact("left", "left a thread or a task running, which replay would not start again")
    noting.record_late(scope.run, note, contact)

    def close_if_all_ended(_: Work) -> None:
        # Work that neither made contact nor a call can only have written to memory, and no record has that.
        acted = (scope.record and contact_of(scope.record)) or scope.run.journal.children.get(scope.key)
        if acted and all(work.done() for work in left):
            noting.close_note(scope.run, note)

    for work in left:
        work.add_done_callback(close_if_all_ended)


def _is_cancelling(work: Work) -> bool:
    # Tasks have this method from Python 3.11 on.
    return bool(getattr(work, "cancelling", int)())
