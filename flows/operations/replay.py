"""`replay`: run a crew from one task of an earlier job. The tasks before it keep the outputs that they had there."""

from __future__ import annotations

from typing import Any

from crewai import Crew, Task, TaskOutput
from crewai.tasks.conditional_task import ConditionalTask

from crewledger.flows import seams
from crewledger.flows.engine.calls.results import describe
from crewledger.flows.engine.scopes.run import label
from crewledger.flows.model.errors import Conflict
from crewledger.flows.operations.run import kick_off
from crewledger.flows.operations.work import Work
from crewledger.flows.seams.required.tasks import identity
from crewledger.flows.service.replay_source import ReplaySource, stored_source


def replay(work: Work) -> dict[str, Any]:
    seams.require_feature(work.scope, "features.start_from_task")
    from crewledger.flows.seams.features.start_from_task import starting_at

    crew, job = work.crew(), work.scope.run.job
    source = stored_source(work.stores.records(job))
    _require_same_start(crew, source)
    for position, task in enumerate(crew.tasks[: source.position]):
        task.output = _kept_output(task, source.kept.get(position))
    with starting_at(crew, source.position):
        return describe(kick_off(work, crew, source.inputs | (work.input.get("inputs") or {}))) | work.usage()


def _require_same_start(crew: Crew, source: ReplaySource) -> None:
    """The task to start from may have been reworded, which is a common reason to replay it."""
    for task in crew.tasks[source.position : source.position + 1]:
        if identity(task).loose == source.key or label(task.name or f"task {source.position + 1}") == source.name:
            return
    raise Conflict(f"the crew no longer has the task {source.name!r} in the place where it ran")


def _kept_output(task: Task, kept: dict[str, Any] | None) -> TaskOutput:
    if kept is None and isinstance(task, ConditionalTask):
        return task.get_skipped_task_output()
    if kept is None or identity(task).loose != kept["key"]:
        raise Conflict("a task before the one to replay has changed since it ran, so its output cannot be kept")
    fields, shape = dict(kept["output"]), task.output_pydantic or task.response_model
    values = fields.pop("pydantic")
    model = shape.model_validate(values, strict=False, by_name=True) if shape and values is not None else None
    return TaskOutput(**fields, pydantic=model)
