"""The two plain shapes of a recorded call: one that is skipped once finished, and one that is always entered."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Any

from crewledger.flows.engine import outcomes
from crewledger.flows.engine.contact.facts import contact_of
from crewledger.flows.engine.contact.reach import look_ahead
from crewledger.flows.engine.identity import Identity
from crewledger.flows.engine.journal import Match, Weight
from crewledger.flows.engine.memory import recording, skipping
from crewledger.flows.engine.memory.watch import Code, Watch
from crewledger.flows.engine.prompts import Fingerprint, fingerprint
from crewledger.flows.engine.scope import Scope
from crewledger.flows.engine.unwinding import Stopped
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
    describe: Callable[[Any], dict[str, Any]] = lambda _: {},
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


def recorded(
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
    """A callback, or a memo: something of CrewAI's own that would come out differently a second time."""
    run = parent.run
    guard = Weight.NONE if kind == "memo" else Weight.EFFECT
    stem = slug(name) + (f".{asked.loose}" if asked else stem)
    code = code or (None if kind == "memo" else Code(body, {"function": body}))
    key, record = yield from parent.locate(kind, stem, name, guard=guard, match=asked.match if asked else _any)
    if record and run.journal.replays(record):
        return (yield from skip(parent, record, code, partial(watched, body=body)))
    record = run.begin(key, kind, name, resumable=resumable, exact=asked and asked.exact)
    scope = Scope(run, parent, record)
    scope.unrecorded = kind == "memo"
    if kind != "memo":
        run.boundary(f"before-{kind}", record)
    return (yield from perform(scope, record, body, code))


def open_container(
    parent: Scope,
    kind: Kind,
    name: str,
    stem: str,
    asked: Fingerprint | None = None,
    stem_in_format_1: Callable[[], str] | None = None,
) -> Procedure[tuple[Scope, Record, bool]]:
    """Find or begin the record of a crew, a task or the like. The flag says whether it is new."""
    match = asked.match if asked else _any
    key, found = yield from parent.locate(
        kind, stem, name, guard=Weight.EFFECT, match=match, stem_in_format_1=stem_in_format_1
    )
    record = found or parent.run.begin(key, kind, name, exact=asked and asked.exact)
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
        scope.turns.forget([record])
        raise
    if scope.aborted:
        scope.check()
    if record.kind != "flow":
        scope.close()
    if scope.parent:
        try:
            yield from scope.turns.take_turn(scope, record)
        finally:
            scope.turns.end_container(record)
    is_new = record.status != "returned"
    end(result, {})
    if is_new:
        scope.turns.note_return(scope, record)
    return result


def open_kickoff(
    parent: Scope, kind: Kind, name: str, subject: Any, inputs: Any, files: str = ""
) -> Procedure[tuple[Scope, Record]]:
    """Kickoffs may run side by side, so one is known by its inputs and the digest of its files."""
    journal, tasks = parent.run.journal, subject.tasks if kind == "crew" else []
    if kind != "flow":
        members = [subject, *tasks, *(subject.agents if kind == "crew" else [])]
        journal.generated.update(str(member.id) for member in members)
    # The job's own kickoff has no rival.
    if not parent.parent:
        scope, record, _ = yield from open_container(parent, kind, name, slug(name))
    else:
        # Crews that are built from different texts often have no inputs, and all have the same name.
        work = [[task._original_description or task.description, task.agent and task.agent.role] for task in tasks]
        identity = Identity(journal, inputs)
        asked = fingerprint([identity.text()], hint=codec.digest(work)[:12] if work else "")
        stem = ".".join(filter(None, [slug(name), asked.loose, files]))

        def in_format_1() -> str:
            return f"{slug(name)}.{fingerprint([codec.canonical(codec.encode_as_format_1(inputs))]).loose}"

        scope, record, _ = yield from open_container(parent, kind, name, stem, asked, in_format_1)
        identity.note_if_unmatchable(parent.key, record)
    scope.subject = subject
    return scope, record


def _any(_: Record) -> Match:
    return Match.SAME
