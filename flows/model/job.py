"""A job: the state of its action Flow, the ways that state can end, and the view that callers get of it."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, Literal, overload

from pydantic import BaseModel, Field, model_validator

from crewledger.flows.failures import RESUMABLE, FailureClass, class_of_type
from crewledger.flows.output import within_frame

SCHEMA_VERSION = 2

Status = Literal["running", "completed", "failed", "cancelled"]
Phase = Literal[
    "queued", "executing", "awaiting_approval", "awaiting_feedback", "cancelling", "done", "rejected", "needs_review"
]
Removal = Literal["pruned", "erased"]
#: Why a job is being stopped. An interrupt is Ctrl-C, or the cancellation of the task that waits for it.
Stop = Literal["cancel", "timeout", "interrupt"]
#: The phases in which an attempt owns the job.
OWNED = ("executing", "cancelling")


@dataclass(frozen=True)
class Event:
    """An entry of a job's event log, before it has its number."""

    name: str
    data: dict[str, Any]


class Usage(BaseModel):
    total_tokens: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cache_creation_tokens: int = 0
    successful_requests: int = 0

    def add(self, counts: Mapping[str, int]) -> None:
        for name, count in counts.items():
            setattr(self, name, getattr(self, name) + count)


class JobError(BaseModel):
    """Why a job failed. It never quotes an exception, a prompt or an argument; the timeline has those."""

    type: str
    message: str
    failure_class: FailureClass = "permanent"
    #: Whether resuming the job can help.
    resumable: bool = False

    @model_validator(mode="before")
    @classmethod
    def _classified(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        failure_class = fields.get("failure_class") or class_of_type(fields.get("type", ""))
        return {"failure_class": failure_class, "resumable": failure_class in RESUMABLE, **fields}


class UncertainEffect(BaseModel):
    receipt_id: str
    operation_id: str
    name: str


class Job(BaseModel):
    """What callers see of a job."""

    action_id: str
    state_id: str
    crew_id: str
    operation: str
    status: Status
    phase: Phase
    attempt: int
    event_count: int
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    output: dict[str, Any] | None
    usage: Usage
    #: None if the cost of some model call is unknown.
    cost: float | None
    error: JobError | None
    uncertain_outcome: bool
    uncertain_effects: list[UncertainEffect]
    waiting_for: list[dict[str, Any]]
    #: Why the job waits in memory, if it does.
    held: str | None
    cancel_reason: str | None
    forked_from: str | None
    content_removed: Removal | None


class JobState(BaseModel):
    """The truth about a job. The caller's input is stored apart, so that it can overwrite none of this."""

    id: str = ""
    schema_version: int = SCHEMA_VERSION
    action_id: str = ""
    crew_id: str = ""
    operation: str = "run"
    request_hash: str = ""
    forked_from: str | None = None
    #: Who started it, and the jobs that it is forked from. None of them may approve its effects.
    started_by: list[str] = Field(default_factory=list)
    #: Whether model calls are asked to stream their tokens.
    stream: bool = False
    #: The caller's W3C `traceparent` and `tracestate`.
    trace_context: dict[str, str] = Field(default_factory=dict)

    status: Status = "running"
    phase: Phase = "queued"
    event_count: int = 0
    created_at: float = 0
    started_at: float | None = None
    finished_at: float | None = None

    attempt: int = 0
    #: Raised by each attempt and by whoever takes the job from one. A write under an older number fails.
    fence: int = 0
    #: A waiting job has one if it was held, or left code unfinished that may not simply be run again.
    owner: str | None = None
    #: Attempts in a row that recorded nothing new.
    barren_attempts: int = 0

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
    #: The call at which the job stopped for review, and the calls that an explicit resume has let through.
    under_review: str | None = None
    waived: list[str] = Field(default_factory=list)
    waiting_for: list[dict[str, Any]] = Field(default_factory=list)
    held: str | None = None
    #: Whether it is held only for a step that runs beside the wait, such as a timer, which replay would start again.
    held_for_step: bool = False
    #: False once the input and the journal are gone.
    replayable: bool = True
    content_removed: Removal | None = None
    output: dict[str, Any] | None = None

    def view(self) -> Job:
        own = {name: getattr(self, name) for name in Job.model_fields if name != "state_id"}
        times = {name: moment(own[name]) for name in ("created_at", "started_at", "finished_at")}
        cost = None if self.has_unknown_cost else self.cost
        return Job.model_construct(**{**own, **times, "state_id": self.id, "cost": cost})

    def spend(self, usage: Mapping[str, int], cost: float | None) -> None:
        self.usage.add(usage)
        self.cost = round(self.cost + (cost or 0), 12)
        self.has_unknown_cost |= cost is None

    def start_clock(self) -> None:
        seconds = None if self.timeout_ms is None else self.timeout_ms / 1000
        self.seconds_left = seconds if self.clock == "executing" else None
        self.deadline = time.time() + seconds if seconds and self.clock == "wall" else None

    @property
    def timed_out(self) -> bool:
        return self.status == "failed" and self.stopping == "timeout"

    def overdue(self) -> bool:
        return self.deadline is not None and self.deadline <= time.time()

    def begin_attempt(self, owner: str) -> None:
        self.phase, self.owner = "executing", owner
        self.attempt += 1
        self.fence += 1
        self.barren_attempts += 1
        self._run_clock()

    def hold(self, phase: Phase, reason: str, *, for_step: bool) -> None:
        """Wait for a person without ending the attempt."""
        self.phase, self.held, self.held_for_step, self.barren_attempts = phase, reason, for_step, 0
        self._stop_clock(time.time())

    def wake(self) -> None:
        """Give a waiting job back to its owner. If that has died, the job is recovered as after any crash."""
        self.phase, self.held = "executing", None
        self._run_clock()

    def _run_clock(self) -> None:
        if self.seconds_left is not None:
            self.deadline = time.time() + self.seconds_left

    def set_aside(self, phase: Phase, *, since: float | None = None) -> None:
        """End the attempt and keep the job running: it is queued again, or waits for a person."""
        self.phase, self.owner, self.held, self.waiting_for = phase, None, None, []
        self._stop_clock(since or time.time())

    def _stop_clock(self, now: float) -> None:
        if self.clock == "executing" and self.deadline is not None:
            self.seconds_left, self.deadline = max(0.0, self.deadline - now), None

    def complete(self, output: dict[str, Any]) -> Event:
        self._end("completed", "done", in_doubt=False)
        self.output = output | {"uncertain_effects": self._listed_effects()}
        return Event("completed", within_frame(self.output))

    def fail(self, error: JobError, phase: Phase = "done", *, in_doubt: bool = False) -> Event:
        self._end("failed", phase, in_doubt=in_doubt)
        self.error = error
        return Event("failed", self._ending() | {"error_type": error.type} | error.model_dump(exclude={"type"}))

    def cancel(self, *, in_doubt: bool = False) -> Event:
        self._end("cancelled", "done", in_doubt=in_doubt)
        return Event("cancelled", self._ending())

    def time_out(self, *, in_doubt: bool = False) -> Event:
        message = f"the job passed its timeout of {self.timeout_ms} ms and was stopped; a resume starts a new clock"
        self.stopping = "timeout"
        return self.fail(JobError(type="TimeoutError", message=message), in_doubt=in_doubt)

    def _end(self, status: Status, phase: Phase, *, in_doubt: bool) -> None:
        self.status, self.phase, self.finished_at = status, phase, time.time()
        self.owner = self.deadline = self.held = None
        self.waiting_for = []
        self.uncertain_outcome = in_doubt or bool(self.uncertain_effects)

    def _ending(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "phase": self.phase,
            "uncertain_outcome": self.uncertain_outcome,
            "uncertain_effects": self._listed_effects()[:100],
        }

    def _listed_effects(self) -> list[dict[str, Any]]:
        return [effect.model_dump() for effect in self.uncertain_effects]


@overload
def moment(seconds: float) -> datetime: ...
@overload
def moment(seconds: None) -> None: ...
def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, timezone.utc)
