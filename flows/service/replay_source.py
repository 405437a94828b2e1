"""Where a job of the `replay` operation (CrewAI's `Crew.replay`) starts: a task of an earlier job.

This is copied into the new job's journal when it is admitted, so it does not depend on the earlier job afterwards.
"""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from crewledger.flows.model.errors import InvalidRequest
from crewledger.flows.model.job import JobState
from crewledger.flows.store.record_body import RecordBody
from crewledger.flows.store.records import Record, enclosing
from crewledger.receipts import codec

_KEY = "memo:origin#0"


class ReplaySource(NamedTuple):
    inputs: dict[str, Any]
    #: The task to start from: its position, its name and its key.
    position: int
    name: str
    key: str
    #: The `key` and `output` of each finished task before it, by position.
    kept: dict[int, dict[str, Any]]

    def record(self) -> Record:
        now = time.time()
        body: RecordBody = {"result": codec.encode(self._asdict())}
        return Record(0, _KEY, "memo", "replay origin", 1, now, "returned", 0, now, body=body)


def find_source(source: JobState, source_input: dict[str, Any], records: list[Record], task_id: str) -> ReplaySource:
    live = {record.key: record for record in records if record.status != "superseded"}
    task = next(record for record in records if record.kind == "task" and record.ref == task_id)
    around = [live[key] for key in enclosing(task.key)]
    if (position := task.body["index"]) is None or [outer.kind for outer in around] not in (["crew"], ["crew", "item"]):
        raise InvalidRequest(f"task {task_id!r} is not one of a crew's own; fork job {source.action_id!r} from it")
    if source.operation == "replay":
        earlier = stored_source(records)
        inputs, kept = earlier.inputs | (source_input.get("inputs") or {}), earlier.kept
    elif source.operation == "batch_run":
        inputs, kept = source_input["inputs"][int(_stem(around[-1]))], {}
    else:
        inputs, kept = source_input if source.operation == "run" else source_input.get("inputs") or {}, {}
    for sibling in live.values():
        before = sibling.scope == task.scope and sibling.body.get("index") in range(position)
        if before and sibling.status != "returned":
            raise InvalidRequest(f"task {sibling.name!r} before it never finished; replay from there ({sibling.ref})")
        if before:
            kept[sibling.body["index"] or 0] = {"key": _stem(sibling), "output": codec.decode(sibling.body["result"])}
    return ReplaySource(inputs, position, task.name, _stem(task), kept)


def stored_source(records: list[Record]) -> ReplaySource:
    return ReplaySource(**codec.decode(next(record for record in records if record.key == _KEY).body["result"]))


def _stem(record: Record) -> str:
    return record.key.rpartition(":")[2].partition("#")[0]
