"""Child jobs: the state of a call of `map` and of each of its inputs, and the error with which it fails."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from crewledger.flows.model.errors import Refusal
from crewledger.flows.model.failure_classes import FailureClass
from crewledger.flows.model.job import JobState
from crewledger.flows.model.job_fields import Stop
from crewledger.flows.model.views import Children, JobError, Spent

DEFAULT_CONCURRENCY = 20
MAX_CHILDREN = 10_000
#: How many generations of children a job may have beneath it.
MAX_DEPTH = 10
#: Of all the inputs of one call, and of all its outputs.
MAX_INPUTS_BYTES = 64 * 1024 * 1024
MAX_OUTPUTS_BYTES = 128 * 1024 * 1024
MAP_PREFIX = "map_"
#: The key of the wait in which a job that is to be undone lets its unfinished children end first.
UNDO_WAIT = "children_undone"

#: A child that is to run "again" has failed, and its parent has been resumed since. It waits for its turn as a
#: "pending" one does, and is "reopening" from when it has that turn until it has been resumed.
ItemStatus = Literal["pending", "running", "completed", "failed", "again", "reopening"]
UNDER_WAY: tuple[ItemStatus, ...] = ("running", "reopening")
IN_LINE: tuple[ItemStatus, ...] = ("again", "pending")


class ChildFailed(Refusal):
    """Some children of a `map` did not complete. The others did, and a resume of the parent runs only these."""

    def __init__(
        self,
        message: str,
        failed: Sequence[str] = (),
        outputs: Sequence[dict[str, Any] | None] = (),
        failure_class: FailureClass = "permanent",
        resumable: bool = True,
    ) -> None:
        super().__init__(message)
        #: The action ids of the children that did not complete.
        self.failed = list(failed)
        #: In the order of the inputs, with None for each of those.
        self.outputs = list(outputs)
        self.failure_class, self.resumable = failure_class, resumable


class Item(BaseModel):
    """One input of a map, and what is known of its child."""

    action_id: str
    map_id: str
    position: int
    status: ItemStatus = "pending"
    #: What has been added to the map's `spent` for this child, and the child's attempt at that time.
    counted: Spent = Field(default_factory=Spent)
    attempt: int = 0
    #: Why it did not complete. Its `resumable` says whether it still can.
    error: JobError | None = None
    #: In a fork of the parent: the child of the source whose work this one goes on from.
    fork_of: str | None = None


class Budget(BaseModel):
    """The parent's limits, which its own usage and its children's count towards. None is no limit."""

    max_tokens: int | None = None
    max_cost: float | None = None
    max_model_calls: int | None = None

    def spent_by(self, job: JobState, spent: Spent) -> JobError | None:
        used = (spent.usage.total_tokens, spent.cost, spent.usage.successful_requests)
        for (name, limit), amount in zip(self, used, strict=True):
            if limit is not None and amount >= limit:
                message = (
                    f"job {job.action_id!r} and its children have used {amount:.10g} of its budget {name}={limit:.10g}"
                )
                return JobError(type="BudgetExceeded", message=f"{message}; raise it in the policy, then resume")
        if self.max_cost is not None and job.children and job.children.spent.has_unknown_cost:
            message = (
                f"max_cost is set, but a child of job {job.action_id!r} has called a model of unknown cost; add that "
                "to the prices of the child's policy, and to go on with this job, use max_tokens instead and resume"
            )
            return JobError(type="UnpricedModel", message=message)
        return None


class Map(BaseModel):
    map_id: str
    crew_id: str
    concurrency: int
    budget: Budget
    #: How many items have each status.
    counts: dict[ItemStatus, int] = Field(default_factory=dict)
    spent: Spent = Field(default_factory=Spent)
    output_bytes: int = 0
    #: Whether a child has ended with effects that could be undone.
    undoable: bool = False
    #: Whether the parent was last resumed with many others, so that nobody has looked at what its children did.
    in_bulk: bool = False
    #: How its children have been stopped with the parent. A child that is resumed after that is left to run.
    stopped: Stop | None = None

    def count(self, *statuses: ItemStatus) -> int:
        return sum(self.counts.get(status, 0) for status in statuses)

    def move(self, item: Item, status: ItemStatus) -> None:
        self.counts[item.status] -= 1
        self.counts[status], item.status = self.count(status) + 1, status


def total_of(maps: Sequence[Map]) -> Children:
    spent = Spent()
    for each in maps:
        spent = spent.plus(each.spent)
    return Children(
        total=sum(sum(each.counts.values()) for each in maps),
        running=sum(each.count(*UNDER_WAY) for each in maps),
        completed=sum(each.count("completed") for each in maps),
        failed=sum(each.count("failed") for each in maps),
        spent=spent,
        undoable=any(each.undoable for each in maps),
    )


def map_id_of(parent: JobState, key: str) -> str:
    """From the call's place in the journal, so every attempt comes to the same one."""
    return MAP_PREFIX + uuid.uuid5(uuid.UUID(parent.id), key).hex


def child_id(parent: JobState, map_id: str, position: int) -> str:
    return f"{parent.action_id[:200]}.{map_id[-12:]}.{position}"
