"""The tasks of a job's own crews, as its journal has them."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from crewledger.flows.model import gateway_json
from crewledger.receipts import codec
from crewledger.receipts.db.database import Database, where

#: A crew that runs inside one of these is part of a tool's work, which only operators may read.
_INNER = frozenset({"task", "effect", "read"})


class TaskResult(NamedTuple):
    task_id: str
    name: str
    #: As an entry of an output's `tasks_output`. None unless the task has completed.
    output: dict[str, Any] | None
    seconds: float


def read_tasks(database: Database, state_id: str, task_id: str | None = None) -> list[TaskResult]:
    """In the order in which they began."""
    clause, values = where({"state_id = ?": state_id, "ref = ?": task_id})
    rows = database.read(
        f"SELECT key, ref, name, body_json FROM journal {clause} AND kind = 'task' AND status <> 'superseded' "
        "ORDER BY began",
        values,
    )
    bodies = [(row, json.loads(row["body_json"])) for row in rows if _is_own(row["key"])]
    return [
        TaskResult(
            row["ref"], row["name"], gateway_json.coerce(codec.plain(body.get("result"))), body.get("seconds", 0)
        )
        for row, body in bodies
    ]


def _is_own(key: str) -> bool:
    around = [part.partition(":")[0] for part in key.split("/")[:-1]]
    # A crew inside a crew makes its plan, or runs in a callback.
    return _INNER.isdisjoint(around) and around.count("crew") <= 1
