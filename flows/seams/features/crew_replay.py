"""The task outputs for `Crew.replay`. CrewAI keeps them, with the prompts, in one file that each kickoff clears.

In a job, "the latest kickoff" is the job's own, and is held in memory.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

from crewai import Task
from crewai.memory.storage.kickoff_task_outputs_storage import KickoffTaskOutputsSQLiteStorage
from crewai.utilities.crew_json_encoder import CrewJSONEncoder
from crewai.utilities.task_output_storage_handler import TaskOutputStorageHandler

from crewledger.flows.engine.scopes.run import Run
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import instead, replace
from crewledger.flows.store.records import SKIPPED, enclosing
from crewledger.receipts import codec

Row = dict[str, Any]

_latest: WeakKeyDictionary[Run, dict[int, Row]] = WeakKeyDictionary()


def install() -> None:
    instead(TaskOutputStorageHandler, "__init__", lambda *_: None)
    instead(TaskOutputStorageHandler, "reset", _reset)
    instead(TaskOutputStorageHandler, "update", _update)
    instead(TaskOutputStorageHandler, "load", _load)
    replace(TaskOutputStorageHandler, "__getattr__", _open_on_demand)


def _open_on_demand(handler: TaskOutputStorageHandler, name: str) -> KickoffTaskOutputsSQLiteStorage:
    """A crew that was built in a job may be used outside one."""
    if name != "storage":
        raise AttributeError(name)
    handler.storage = KickoffTaskOutputsSQLiteStorage()
    return handler.storage


def _reset(scope: Scope, *_: object) -> None:
    _latest[scope.run] = {}


def _update(scope: Scope, _: object, __: object, task_index: int, log: Row) -> None:
    run = scope.run
    task: Task = log["task"]
    row: Row = {"task_id": str(task.id), "task_key": task.key, "expected_output": task.expected_output}
    row |= {name: log[name] for name in ("output", "task_index", "inputs", "was_replayed")}
    # The user may go on to change these. A value that cannot be copied must not fail the job.
    with suppress(Exception):
        row = deepcopy(row)
    _latest.setdefault(run, {})[task_index] = row
    # A resume skips the step around this crew, and a later step may still replay it.
    if scope.kind == "crew" and scope.record and any(outer.kind in SKIPPED for outer in scope.lineage()):
        stored = codec.encode(row | {"output": row["output"] | {"messages": []}}, stand_in=codec.opaque)
        with run.lock:
            scope.record.body.setdefault("task_outputs", {})[str(task_index)] = stored


def _load(scope: Scope, original: Callable[[Any], list[Row] | None], handler: Any) -> list[Row]:
    if scope.run not in _latest:
        rows = _of_skipped_kickoff(scope.run) or original(handler) or []
        _latest[scope.run] = {row["task_index"]: row for row in rows}
    return [json.loads(json.dumps(row, cls=CrewJSONEncoder)) for _, row in sorted(_latest[scope.run].items())]


def _of_skipped_kickoff(run: Run) -> list[Row]:
    with run.lock:
        skipped = [
            record
            for record in run.journal.records.values()
            if "task_outputs" in record.body and not run.seen.isdisjoint(enclosing(record.key))
        ]
    latest = max(skipped, key=lambda record: record.began, default=None)
    return [codec.plain(row) for row in latest.body["task_outputs"].values()] if latest else []
