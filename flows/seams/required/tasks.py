"""A task is a scope, found by its key and its ordinal among equal keys. It is entered again, and its calls replay."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from crewai import Task

from crewledger.flows.engine.calls import containers, recorded
from crewledger.flows.engine.calls.results import describe_task
from crewledger.flows.engine.matching.prompts import Fingerprint, fingerprint
from crewledger.flows.engine.matching.task_edits import CrewTask
from crewledger.flows.engine.scopes.run import label
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import around, require_private
from crewledger.flows.store.record_body import RecordBody
from crewledger.flows.store.records import Record
from crewledger.receipts import codec
from crewledger.receipts.support.procedure import Procedure

_AGENT_TEXTS = ("role", "goal", "backstory")
_opened: ContextVar[tuple[Scope, Record] | None] = ContextVar("crewledger_opened_task", default=None)


def install() -> None:
    require_private(Task, "_original_description", "_original_expected_output")
    around(Task, "execute_async", _hand_to_thread)
    around(Task, ("_execute_core", "_aexecute_core"), _execute)
    around(Task, "_save_file", save_once)


def identity(task: Task) -> Fingerprint:
    """Of what CrewAI makes the task's key from. The key itself would change with a date in either."""
    return fingerprint(
        [task._original_description or task.description, task._original_expected_output or task.expected_output]
    )


def _hand_to_thread(
    scope: Scope, original: Callable[..., Any], task: Task, /, *args: Any, **kwargs: Any
) -> Procedure[Any]:
    """Threads start in any order, so an async task gets its ordinal before it gets its thread."""
    given = dict(zip(("agent", "context"), args, strict=False)) | kwargs
    token = _opened.set((yield from _open(scope, task, given.get("agent"), given.get("context"))))
    try:
        return (yield partial(original, task, *args, **kwargs))
    finally:
        _opened.reset(token)


def _execute(scope: Scope, original: Callable[..., Any], task: Task, agent: Any, /, *args: Any) -> Procedure[Any]:
    opened = _opened.get()
    if not (opened and opened[0].subject is task and opened[0].parent is scope):
        opened = yield from _open(scope, task, agent, args[0])
    inner, record = opened

    def report(outcome: Any) -> RecordBody:
        scope.run.recorder.emit("task_failed" if isinstance(outcome, Exception) else "task_completed", inner.task)
        if isinstance(outcome, Exception):
            return {}
        # What `replay` keeps and `test` reports.
        return {"result": codec.encode(describe_task(outcome)), "seconds": task.execution_duration or 0.0}

    return (yield from containers.enter_container(inner, record, partial(original, task, agent, *args), report))


def _open(scope: Scope, task: Task, agent: Any, context: Any) -> Procedure[tuple[Scope, Record]]:
    run = scope.run
    siblings = scope.subject.tasks if scope.kind == "crew" else [task]
    index = next((index for index, sibling in enumerate(siblings) if sibling is task), None)
    # A task without a name goes by its position, as its description is part of a prompt.
    name = task.name or ("planning" if index is None else f"task {index + 1}")
    asked = identity(task)
    now = None if index is None else _in_crew(scope, label(name), index, agent or task.agent, context)
    inner, record, new = yield from containers.open_container(
        scope, "task", name, asked.loose, asked, compare=now.find_among if now else None
    )
    if now and not new:
        inner.change = now.compare(record)
    if new:
        definition = now.definition() if now else None
        with run.lock:
            if definition:
                record.body.setdefault("definition", definition)
            record.ref = str(uuid.uuid5(uuid.UUID(run.job.id), record.key))
            record.body["index"] = index
            run.recorder.put(record)
    role = getattr(agent or task.agent, "role", "")
    inner.subject = task
    about = {"task_id": record.ref, "task_index": index or 0, "task_name": record.name, "agent_role": label(role)}
    inner.task = scope.task | about
    if new:
        run.recorder.emit("task_started", inner.task)
    return inner, record


def _in_crew(scope: Scope, name: str, index: int, agent: Any, context: Any) -> CrewTask | None:
    """Only in a crew is all the data of a task known: the crew's inputs, and the task's context."""
    if scope.kind != "crew" or not (record := scope.record):
        return None
    run, crew = scope.run, scope.subject
    stems = [identity(task).loose for task in crew.tasks]
    run.expected.update(f"{scope.key}/task:{stem}" for stem in stems)
    with run.lock:
        if "tasks" not in record.body:
            record.body["tasks"] = stems
            run.recorder.put(record)
    owners = [("its", crew.tasks[index], ("description", "expected_output")), ("its agent's", agent, _AGENT_TEXTS)]
    if getattr(agent, "allow_delegation", False):
        owners += [(f"agent {number}'s", each, _AGENT_TEXTS) for number, each in enumerate(crew.agents, 1)]
    texts = {
        f"{whose} {field}": str(getattr(owner, f"_original_{field}", None) or getattr(owner, field, ""))
        for whose, owner, fields in owners
        for field in fields
    }
    return CrewTask(name, index, texts, str(context or ""), stems, record.body["tasks"])


def save_once(scope: Scope, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    """A later step may have changed or moved the task's output file, and replay must not bring it back."""
    return recorded.call(scope, "memo", "output file", partial(original, *args, **kwargs))
