"""What is stored of a job, and what follows from that. The changes of its phase are in `job.py`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field

from crewledger.flows.model.compensation import Compensation
from crewledger.flows.model.phases import (
    Phase,
    Stage,
    Status,
    stage_of,
)
from crewledger.flows.model.plans import ConcurrencyLimits
from crewledger.flows.model.start_options import StartOptions
from crewledger.flows.model.views import Children, Job, JobError, Removal, Spent, UncertainEffect, Usage, moment
from crewledger.flows.model.waits import ListedWait, Wait

SCHEMA_VERSION = 2

#: Why a job is being stopped. An interrupt is Ctrl-C, or the cancellation of the task that waits for it.
Stop = Literal["cancel", "timeout", "interrupt"]


class JobFields(BaseModel):
    """The caller's input is stored apart, so that it can overwrite none of this."""

    id: str = ""
    schema_version: int = SCHEMA_VERSION
    action_id: str = ""
    crew_id: str = ""
    operation: str = "run"
    request_hash: str = ""
    forked_from: str | None = None
    #: The `version` of the registry entry that the job runs on.
    version: str | None = None
    #: Who started it, or any job that it is forked from. None of them may approve its effects.
    started_by: list[str] = Field(default_factory=list)
    #: The crews that its starter is limited to, and so its children are. None is all.
    caller_crews: list[str] | None = None
    #: The action id of the job whose `map` started it, and how many such jobs are above it.
    parent: str | None = None
    depth: int = 0
    children: Children | None = None
    #: Whether model calls are asked to stream their tokens.
    stream: bool = False
    #: The caller's W3C `traceparent` and `tracestate`.
    trace_context: dict[str, str] = Field(default_factory=dict)
    options: StartOptions = Field(default_factory=StartOptions)
    #: Whether a caller blocked on it when it was started.
    attended: bool = True
    #: Whether it has a row in `amp_hooks`, so that no other job need look for one.
    has_amp_hooks: bool = False
    #: Its crew's limits at its last claim, for a process without the registry that wakes it.
    concurrency_limits: ConcurrencyLimits | None = None

    #: Only `move` changes these two.
    status: Status = Field(default="running", frozen=True)
    phase: Phase = Field(default="queued", frozen=True)
    event_count: int = 0
    created_at: float = 0
    started_at: float | None = None
    finished_at: float | None = None

    attempt: int = 0
    #: The releases of CrewAI that its attempts have run on, in order.
    crewai_versions: list[str] = Field(default_factory=list)
    #: Raised by each attempt and by whoever takes the job from one. A write under an older number fails.
    fence: int = 0
    #: The token of the attempt that has the job. A waiting job keeps it if it is held, or if it left memory with
    #: unfinished code that is not safe to run again; the owner is then dead, which sends the job through recovery.
    owner: str | None = None
    #: Attempts in a row that recorded nothing new. Format 1 has the second name.
    no_progress_attempts: int = Field(
        default=0, validation_alias=AliasChoices("no_progress_attempts", "barren_attempts")
    )

    #: Transient failures since the job last got further or was resumed, and the most work that an attempt has passed.
    failed_tries: int = 0
    furthest_progress: int = 0
    #: Whether it has failed because it has no automatic retry left.
    retries_spent: bool = False

    timeout_ms: int | None = None
    #: On the "executing" clock only the time inside attempts counts.
    clock: Literal["wall", "executing"] = "wall"
    deadline: float | None = None
    seconds_left: float | None = None
    stopping: Stop | None = None
    cancel_reason: str | None = None

    usage: Usage = Field(default_factory=Usage)
    #: What its model calls have cost, leaving out those whose cost is unknown.
    cost: float = 0.0
    has_unknown_cost: bool = False
    error: JobError | None = None
    uncertain_outcome: bool = False
    uncertain_effects: list[UncertainEffect] = Field(default_factory=list)
    #: Receipts that stopped the job, and must be resolved before it resumes.
    stopped_by: list[str] = Field(default_factory=list)
    #: The call at which the job stopped for review, and earlier such calls, which a person let run by resuming.
    under_review: str | None = None
    waived: list[str] = Field(default_factory=list)
    #: The last attempt whose calls the code may depart from, since a person has accepted its changes.
    accepted_through: int = 0
    waiting_for: list[ListedWait] = Field(default_factory=list)
    held: str | None = None
    #: Whether it is held only for a step that runs beside the wait, such as a timer, which replay would start again.
    held_for_step: bool = False
    #: Whether it, or a child, may have performed an effect that has an undo. This is synced before any such effect
    #: of its own. A completed job keeps it, since that is undone with its parent.
    undoable: bool = False
    #: Set once the job is to be undone. From then on none of its own work runs.
    compensation: Compensation | None = None
    #: When it was last queued for undoing, and whether its code had been killed at no known place.
    compensating_since: float = 0
    cut_off: bool = False
    #: False once the input and the journal are gone.
    replayable: bool = True
    content_removed: Removal | None = None
    output: dict[str, Any] | None = None

    def view(self) -> Job:
        facts = vars(self) | vars(self.options)
        own = {name: facts[name] for name in Job.model_fields if name != "state_id"}
        times = {name: moment(own[name]) for name in ("created_at", "started_at", "finished_at")}
        cost = None if self.has_unknown_cost else self.cost
        waits = [wait.view() for wait in self.waiting_for]
        if self.compensation and self.status == "running":
            own["phase"] = "compensating"
        own["undoable"] &= self.status != "completed"
        return Job.model_construct(**{**own, **times, "state_id": self.id, "cost": cost, "waiting_for": waits})

    @property
    def stage(self) -> Stage:
        return stage_of(self.status, self.phase)

    def wait(self, key: str) -> Wait | None:
        return next((wait for wait in self.waiting_for if wait.key == key), None)

    @property
    def retry_wait(self) -> Wait | None:
        return next((wait for wait in self.waiting_for if wait.kind == "retry"), None)

    def due_waits(self) -> list[Wait]:
        return [wait for wait in self.waiting_for if wait.due_at is not None and wait.due_at <= time.time()]

    def spend(self, usage: Mapping[str, int], cost: float | None) -> None:
        self.usage.add(usage)
        self.cost = round(self.cost + (cost or 0), 12)
        self.has_unknown_cost |= cost is None

    def spent(self) -> Spent:
        return Spent(usage=self.usage.model_copy(), cost=self.cost, has_unknown_cost=self.has_unknown_cost)

    def count_children(self, children: Children) -> None:
        """Replace the children's share of the job's usage and cost. Doing so twice changes nothing."""
        spent = self.spent().plus(children.spent).minus(self.children.spent if self.children else Spent())
        self.usage, self.cost, self.has_unknown_cost = spent.usage, spent.cost, spent.has_unknown_cost
        self.undoable |= children.undoable and not (self.compensation or (self.children and self.children.undoable))
        self.children = children

    @property
    def own_tokens(self) -> int:
        """Without its children's, for totals in which those count by themselves."""
        return self.usage.total_tokens - (self.children.spent.usage.total_tokens if self.children else 0)

    @property
    def own_cost(self) -> float:
        return round(self.cost - (self.children.spent.cost if self.children else 0), 12)

    def may_reach(self, crew_id: str) -> bool:
        return self.caller_crews is None or crew_id in self.caller_crews

    def ends_for_good(self, stage: Stage) -> bool:
        """Whether, with its present error, this is an ending after which its effects should not stand."""
        is_hopeless = self.retries_spent or not (self.error and self.error.resumable)
        return stage in ("cancelled", "rejected") or (stage == "failed" and is_hopeless)

    @property
    def can_be_resumed(self) -> bool:
        return self.stage in ("failed", "needs_review") and self.replayable and not self.compensation

    @property
    def timed_out(self) -> bool:
        return self.status == "failed" and self.stopping == "timeout"

    def overdue(self) -> bool:
        return self.deadline is not None and self.deadline <= time.time()
