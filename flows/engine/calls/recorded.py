"""A call that is run and recorded once, and skipped by replay from then on."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Any

from crewledger.flows.engine.calls import outcomes
from crewledger.flows.engine.contact import left_running, reads
from crewledger.flows.engine.contact.facts import contact_of
from crewledger.flows.engine.contact.reach import flush, look_ahead
from crewledger.flows.engine.matching.prompts import Fingerprint
from crewledger.flows.engine.memory import recording, skipping
from crewledger.flows.engine.memory.watch import Code, Watch
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.engine.scopes.unwinding import Stopped
from crewledger.flows.store.record_body import RecordBody
from crewledger.flows.store.records import Kind, Record
from crewledger.receipts.support.procedure import Procedure

Body = Callable[[], Any]


def slug(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name[:60], flags=re.ASCII)


def inside(scope: Scope, body: Body, wrapped: Body | None = None) -> Procedure[Any]:
    """Run user code in its scope. If a stop was raised inside it, it is raised again whatever the code did.

    `wrapped` is the user's code, if `body` is ours around it.
    """
    try:
        files = look_ahead(scope, wrapped or body)
        try:
            with scope.current():
                result = yield body
        finally:
            flush(files)
            reads.note_unseen_changes(scope)
    except BaseException as error:
        # A task group may have wrapped the stop in an exception group.
        if isinstance(error, Stopped) or (scope.aborted and not isinstance(error, asyncio.CancelledError)):
            scope.check()
        if isinstance(error, Exception):
            left_running.note_at_end(scope)
        raise
    if scope.aborted:
        scope.check()
    left_running.note_at_end(scope)
    scope.close()
    return result


def watched(watch: Watch, body: Body) -> Procedure[Any]:
    watch.stop_at_gaps()
    watch.enter()
    return (yield from inside(watch.scope, body))


def writes_of(watch: Watch, result: Any = None) -> recording.Writes | None:
    """End the watch. Work that left the process may not be run again, unless it is declared to change nothing."""
    record = watch.scope.record
    assert record
    is_strict = record.kind == "model" or (record.kind == "effect" and not record.body.get("undeclared"))
    may_run_again = record.kind == "read" or not (is_strict or contact_of(record) or record.body.get("gated"))
    if (writes := recording.finish(watch, result, may_run_again=may_run_again)) and record.kind != "step":
        # Calls replay in the order of their ends, which must be the order in which their writes were seen.
        record.ended = writes["tick"]
    return writes


def skip(parent: Scope, record: Record, code: Code | None, again: skipping.Again | None = None) -> Procedure[Any]:
    """Replay finished work: leave memory as it did, and return or raise what it did."""
    run = parent.run
    writes = record.key not in run.seen and record.body.get("writes")
    if code and (yield from skipping.restore(parent, record, code, writes, again)):
        run.seen.add(record.key)
    return outcomes.replay(parent, record)


def perform(
    scope: Scope,
    record: Record,
    body: Body,
    code: Code | None,
    describe: Callable[[Any], RecordBody] = lambda _: {},
) -> Procedure[Any]:
    """Run a call whose record has begun, and sync what it returned or raised before anyone else learns of it."""
    run = scope.run
    watch = code and Watch(scope, code)
    run.control.enter(scope)
    error: BaseException | None = None
    result = None
    try:
        try:
            result = yield from (watched(watch, body) if watch else inside(scope, body))
        except Exception as failure:
            if scope.aborted:
                raise
            error = failure
        except asyncio.CancelledError as cancellation:
            if run.control.halt or record.kind == "memo":
                raise
            error = cancellation
        finally:
            writes = watch and writes_of(watch, result)
        if record.kind != "memo":
            run.boundary(f"after-{record.kind}", record)
        outcome = outcomes.raised(run, error) if error else outcomes.returned(run, record, result)
        told = error or result
        if isinstance(error, asyncio.CancelledError):
            outcome["cancelled"], told = True, futures.CancelledError()
        with run.lock:
            run.finish(record, outcome | {"writes": writes} | describe(told))
        if record.kind != "memo":
            run.save(scope)
            run.boundary("after-save", record)
        run.control.exposed.discard(scope)
    finally:
        run.control.leave(scope)
    if record.kind != "memo":
        scope.turns.note_return(scope, record)
    if error:
        raise error
    return result


def call(
    parent: Scope,
    kind: Kind,
    name: str,
    body: Body,
    *,
    stem: str = "",
    asked: Fingerprint | None = None,
    resumable: bool = False,
    code: Code | None = None,
) -> Procedure[Any]:
    """Run or replay a callback or a memo. A memo is work of CrewAI's own whose result would differ next time."""
    run = parent.run
    stem = slug(name) + (f".{asked.loose}" if asked else stem)
    code = code or (None if kind == "memo" else Code(body, {"function": body}))
    key, record = yield from parent.locate(kind, stem, name, match=asked.match if asked else None)
    if record and run.journal.replays(record):
        return (yield from skip(parent, record, code, partial(watched, body=body)))
    record = run.begin(key, kind, name, resumable=resumable, exact=asked.exact if asked else None)
    scope = Scope(run, parent, record)
    scope.unrecorded = kind == "memo"
    if kind != "memo":
        run.boundary(f"before-{kind}", record)
    return (yield from perform(scope, record, body, code))
