"""The two plain shapes of a recorded call: one that is skipped once finished, and one that is always entered."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable
from typing import Any

from crewledger.flows.replay import outcomes
from crewledger.flows.replay.contact.reach import look_ahead
from crewledger.flows.replay.journal import Weight
from crewledger.flows.replay.prompts import fingerprint
from crewledger.flows.replay.scope import Scope
from crewledger.flows.replay.unwinding import Stopped
from crewledger.flows.replay.writes import Holder, Watch
from crewledger.flows.store.records import Kind, Record
from crewledger.receipts import codec
from crewledger.receipts.procedure import Procedure

Body = Callable[[], Any]


def slug(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name[:60], flags=re.ASCII)


def inside(scope: Scope, body: Body) -> Procedure[Any]:
    """Run user code in its scope. If a stop was raised inside it, it is raised again whatever the code did."""
    try:
        look_ahead(scope, body)
        with scope.current():
            result = yield body
    except BaseException as error:
        # A task group wraps a stop in a group of its own.
        if isinstance(error, Stopped) or (scope.aborted and not isinstance(error, asyncio.CancelledError)):
            scope.check()
        raise
    if scope.aborted:
        scope.check()
    scope.close()
    return result


def perform(
    scope: Scope,
    record: Record,
    body: Body,
    holders: tuple[Holder, ...],
    describe: Callable[[Any], dict[str, Any]] = lambda _: {},
) -> Procedure[Any]:
    """Run a call whose record has begun, and sync what it returned or raised before anyone else learns of it."""
    run = scope.run
    watch = Watch(scope, holders, body)
    run.control.enter(scope)
    error: Exception | None = None
    result = None
    try:
        try:
            result = yield from inside(scope, body)
        except Exception as failure:
            if scope.aborted:
                raise
            error = failure
        finally:
            writes = watch.writes()
        if record.kind != "memo":
            run.boundary(f"after-{record.kind}", record)
        outcome = outcomes.raised(run, error) if error else outcomes.returned(run, record, result)
        with run.lock:
            run.finish(record, outcome | {"writes": writes} | describe(error or result))
        if record.kind != "memo":
            run.save(scope)
            run.boundary("after-save", record)
        run.control.exposed.discard(scope)
    finally:
        run.control.leave(scope)
    if error:
        raise error
    return result


def recorded(
    parent: Scope,
    kind: Kind,
    name: str,
    body: Body,
    *,
    stem: str = "",
    resumable: bool = False,
    holders: tuple[Holder, ...] = (),
) -> Procedure[Any]:
    """A callback, or a memo: something of CrewAI's own that would come out differently a second time."""
    run = parent.run
    guard = Weight.NONE if kind == "memo" else Weight.EFFECT
    key, record = yield from parent.locate(kind, slug(name) + stem, name, guard=guard)
    if record and run.journal.replays(record):
        return outcomes.replay(parent, record, holders)
    record = run.begin(key, kind, name, resumable=resumable)
    scope = Scope(run, parent, record)
    scope.unrecorded = kind == "memo"
    if kind != "memo":
        run.boundary(f"before-{kind}", record)
    return (yield from perform(scope, record, body, () if kind == "memo" else (*parent.holders, *holders)))


def open_container(
    parent: Scope, kind: Kind, name: str, stem: str, exact: str | None = None
) -> Procedure[tuple[Scope, Record, bool]]:
    """Find or begin the record of a crew, a task or the like. The flag says whether it is new."""
    key, found = yield from parent.locate(kind, stem, name, guard=Weight.ANY, exact=exact)
    record = found or parent.run.begin(key, kind, name, exact=exact)
    # A fork reopens the containers around the place that it goes on from.
    reopened = not record.attempt and not record.finished
    record.attempt = record.attempt or int(reopened)
    return Scope(parent.run, parent, record), record, found is None or reopened


def enter_container(
    scope: Scope, record: Record, body: Body, on_end: Callable[[Any], dict[str, Any]] = lambda _: {}
) -> Procedure[Any]:
    """Run a container. `on_end` gets its result or its error, unless an earlier attempt saw it end well."""
    run = scope.run
    with run.lock:
        scope.fails_again = record.status == "raised" and run.journal.replays(record)
        run.journal.retries.discard(record.key)

    def end(outcome: Any, error: dict[str, Any]) -> None:
        if record.status != "returned" and not scope.aborted and not (error and scope.fails_again):
            with run.lock:
                record.body.pop("error", None)
                record.ended = record.finished_at = None
                run.finish(record, error | on_end(outcome))

    try:
        with scope.current():
            result = yield body
    except Stopped:
        scope.check()
        raise
    except Exception as error:
        end(error, {"error": {"type": type(error).__name__}})
        raise
    if scope.aborted:
        scope.check()
    if record.kind != "flow":
        scope.close()
    end(result, {})
    return result


def open_kickoff(
    parent: Scope, kind: Kind, name: str, subject: Any, inputs: Any, files: str = ""
) -> Procedure[tuple[Scope, Record]]:
    """Kickoffs may run side by side, so one is known by its inputs and the digest of its files."""
    stem, exact = slug(name), None
    # The job's own kickoff has no rival.
    if parent.parent:
        loose, exact = fingerprint([codec.canonical(codec.encode(inputs, stand_in=codec.opaque))])
        stem = f"{stem}.{loose}"
        former = parent.run.journal.records.get(f"{parent.key}/{kind}:{stem}#0")
        if files and not (former and former.format == 1):
            stem = f"{stem}.{files}"
    scope, record, _ = yield from open_container(parent, kind, name, stem, exact)
    scope.subject = subject
    return scope, record
