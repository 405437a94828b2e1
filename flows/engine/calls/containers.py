"""Crews, tasks, agents and Flows. Replay always enters these, and the calls inside them are replayed one by one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from crewledger.flows.engine.calls.recorded import Body, slug
from crewledger.flows.engine.matching.identity import Identity
from crewledger.flows.engine.matching.prompts import Fingerprint, fingerprint
from crewledger.flows.engine.scopes.drift import Compare
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.engine.scopes.unwinding import Stopped
from crewledger.flows.store.record_body import RecordBody
from crewledger.flows.store.records import Kind, Record
from crewledger.receipts import codec
from crewledger.receipts.support.procedure import Procedure


def open_container(
    parent: Scope,
    kind: Kind,
    name: str,
    stem: str,
    asked: Fingerprint | None = None,
    stem_in_format_1: Callable[[], str] | None = None,
    compare: Compare | None = None,
) -> Procedure[tuple[Scope, Record, bool]]:
    """Find or begin the record of a crew, a task or the like. The flag says whether it is new."""
    match = asked.match if asked else None
    key, found = yield from parent.locate(
        kind, stem, name, match=match, stem_in_format_1=stem_in_format_1, compare=compare
    )
    record = found or parent.run.begin(key, kind, name, exact=asked.exact if asked else None)
    # A fork reopens the containers around the place that it goes on from.
    reopened = not record.attempt and not record.finished
    record.attempt = record.attempt or int(reopened)
    return Scope(parent.run, parent, record), record, found is None or reopened


def enter_container(
    scope: Scope, record: Record, body: Body, on_end: Callable[[Any], RecordBody] = lambda _: {}
) -> Procedure[Any]:
    """Run a container. `on_end` gets its result or its error, unless an earlier attempt saw it end well."""
    run = scope.run
    with run.lock:
        scope.fails_again = record.status == "raised" and run.journal.replays(record)
        run.journal.retries.discard(record.key)

    def end(outcome: Any, error: RecordBody) -> None:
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
    # A job has only one outermost kickoff, so its name is enough.
    if not parent.parent:
        scope, record, _ = yield from open_container(parent, kind, name, slug(name))
    else:
        # Crews often share a name and have no inputs, so their tasks' texts help to tell them apart.
        work = [[task._original_description or task.description, task.agent and task.agent.role] for task in tasks]
        identity = Identity(journal, inputs)
        asked = fingerprint([identity.text()], hint=codec.digest(work)[:12] if work else "")
        stem = ".".join(filter(None, [slug(name), asked.loose, files]))

        def in_format_1() -> str:
            return f"{slug(name)}.{fingerprint([codec.canonical(codec.encode_as_format_1(inputs))]).loose}"

        scope, record, _ = yield from open_container(parent, kind, name, stem, asked, in_format_1)
        identity.note_if_unmatchable(parent.key, record)
    scope.subject = subject
    if parent.run.is_dry:
        parent.run.kicked_off[record.key] = subject
    return scope, record
