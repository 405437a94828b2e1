"""A job's state, which is also the state of its action Flow, and the changes that are made to it."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field

from crewledger.flows.model import gateway_json
from crewledger.flows.model.compensation import Cause, Compensation, Undo
from crewledger.flows.model.event_size import MAX_EVENT_BYTES, within_frame
from crewledger.flows.model.phases import (
    REOPENED_TO_UNDO,
    TRANSITIONS,
    IllegalTransition,
    Phase,
    Stage,
    Status,
    stage_of,
    status_and_phase,
)
from crewledger.flows.model.plans import ConcurrencyLimits
from crewledger.flows.model.start_options import StartOptions
from crewledger.flows.model.views import Children, Job, JobError, Removal, Spent, UncertainEffect, Usage, moment
from crewledger.flows.model.waits import ListedWait, Wait, phase_of

SCHEMA_VERSION = 2

#: Why a job is being stopped. An interrupt is Ctrl-C, or the cancellation of the task that waits for it.
Stop = Literal["cancel", "timeout", "interrupt"]


@dataclass(frozen=True)
class Event:
    """An entry of a job's event log, before it has its number."""

    name: str
    data: dict[str, Any]


class JobState(BaseModel):
    """A job as it is stored. The caller's input is stored apart, so that it can overwrite none of this."""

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
    #: Whether it may have performed an effect that has an undo. This is synced before any such effect.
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
        return Job.model_construct(**{**own, **times, "state_id": self.id, "cost": cost, "waiting_for": waits})

    @property
    def stage(self) -> Stage:
        return stage_of(self.status, self.phase)

    def move(self, stage: Stage) -> None:
        """Change the status and the phase, if the transition table allows that."""
        reopens = self.compensation and stage == "queued" and self.stage in REOPENED_TO_UNDO
        if stage != self.stage and stage not in TRANSITIONS[self.stage] and not reopens:
            raise IllegalTransition(f"job {self.action_id!r} cannot go from {self.stage} to {stage}")
        vars(self).update(zip(("status", "phase"), status_and_phase(stage), strict=True))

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

    @property
    def can_be_resumed(self) -> bool:
        return self.stage in ("failed", "needs_review") and self.replayable and not self.compensation

    def start_clock(self) -> None:
        seconds = None if self.timeout_ms is None else self.timeout_ms / 1000
        self.seconds_left = seconds if self.clock == "executing" else None
        self.deadline = time.time() + seconds if seconds and self.clock == "wall" else None

    def enter_queue(self) -> list[Event]:
        """Start the clock of a job that is new or resumed, unless it must first wait for its `start_at`."""
        events, start_at = [self.queued_event()], self.options.start_at
        if self.attempt or not start_at or start_at.timestamp() <= time.time():
            self.start_clock()
            return events
        self.move("waiting")
        self.waiting_for = [Wait.of("timer", "start_at", due_at=start_at.isoformat())]
        return [*events, self.waiting_event()]

    @property
    def timed_out(self) -> bool:
        return self.status == "failed" and self.stopping == "timeout"

    def overdue(self) -> bool:
        return self.deadline is not None and self.deadline <= time.time()

    def begin_attempt(self, owner: str) -> None:
        self.move("compensating" if self.compensation else "executing")
        self.owner = owner
        self.attempt += 1
        self.fence += 1
        self.no_progress_attempts += 1
        self._run_clock()

    def hold(self, reason: str, *, for_step: bool) -> None:
        """Wait in memory, without ending the attempt."""
        self.move(phase_of(self.waiting_for))
        self.held, self.held_for_step, self.no_progress_attempts = reason, for_step, 0
        self._stop_clock(time.time())

    def wake(self) -> None:
        """Give a waiting job back to its owner. If that has died, the job is recovered as after any crash."""
        self.move("executing")
        self.held = None
        self._run_clock()

    def _run_clock(self) -> None:
        if self.seconds_left is not None:
            self.deadline = time.time() + self.seconds_left

    def requeue(self, *, stopped_at: float) -> None:
        """Queue a job whose attempt has died."""
        self.move("queued")
        self.owner, self.held, self.waiting_for = None, None, []
        self._stop_clock(stopped_at)

    def leave_memory(self, waits: list[Wait], owner: str | None) -> Event:
        """End the attempt and keep the job running: it waits for these, or with none it is queued again."""
        self.move(phase_of(waits) if waits else "queued")
        self.owner, self.held, self.waiting_for, self.no_progress_attempts = owner, None, waits, 0
        self._stop_clock(time.time())
        return self.waiting_event()

    def _stop_clock(self, now: float) -> None:
        if self.clock == "executing" and self.deadline is not None:
            self.seconds_left, self.deadline = max(0.0, self.deadline - now), None

    def complete(self, output: dict[str, Any]) -> Event:
        self._end("completed", uncertain=False)
        self.undoable = False
        self.output = output | {"uncertain_effects": self._listed_effects()}
        return Event("completed", within_frame(self.output))

    def fail(self, error: JobError, stage: Stage = "failed", *, uncertain: bool = False) -> Event:
        self.error = error
        is_final = stage == "rejected" or (stage == "failed" and (self.retries_spent or not error.resumable))
        if is_final and self.undoable and not self.compensation:
            return self.compensate("rejected" if stage == "rejected" else "failed", cut_off=uncertain)
        self._end(stage, uncertain=uncertain)
        return Event("failed", self._ending() | {"error_type": error.type} | error.model_dump(exclude={"type"}))

    def cancel(self, *, uncertain: bool = False) -> Event:
        if self.undoable and not self.compensation:
            return self.compensate("cancelled", cut_off=uncertain)
        self._end("cancelled", uncertain=uncertain)
        return Event("cancelled", self._ending())

    def time_out(self, *, uncertain: bool = False) -> Event:
        message = f"the job passed its timeout of {self.timeout_ms} ms and was stopped; a resume starts a new clock"
        self.stopping = "timeout"
        return self.fail(JobError(type="TimeoutError", message=message), uncertain=uncertain)

    def compensate(self, cause: Cause, *, cut_off: bool) -> Event:
        """Queue the job to have its effects undone, after which it ends as `cause` says. No timeout applies to that."""
        undos = self.compensation.undos if self.compensation else []
        self.compensation = Compensation(status="running", cause=cause, undos=undos)
        self.move("queued")
        # Its caller may be long gone, so any process that has its crew may take it.
        self.attended = False
        self.compensating_since, self.cut_off, self.no_progress_attempts = time.time(), cut_off, 0
        self.finished_at = self.owner = self.deadline = self.seconds_left = self.held = None
        self.waiting_for, self.uncertain_outcome = [], cut_off or bool(self.uncertain_effects)
        return Event("compensating", {"status": self.status, "cause": cause})

    def note_undos(self, undos: list[Undo], uncertain: list[UncertainEffect]) -> None:
        assert self.compensation
        done = all(undo.status == "undone" for undo in undos)
        self.compensation = Compensation(
            status="done" if done else "incomplete", cause=self.compensation.cause, undos=undos
        )
        self.uncertain_effects, self.uncertain_outcome = uncertain, self.cut_off or bool(uncertain)
        self.undoable = not done

    def end_compensation(self, undos: list[Undo], uncertain: list[UncertainEffect]) -> Event:
        """Give the job the ending that it was queued with. With nothing to undo after all, it is as any other."""
        assert self.compensation
        cause = self.compensation.cause
        self.note_undos(undos, uncertain)
        if cause == "cancelled" or not self.error:
            event = self.cancel(uncertain=self.cut_off)
        else:
            error = self.error.model_copy(update={"resumable": self.error.resumable and not undos})
            event = self.fail(error, cause, uncertain=self.cut_off)
        self.compensation = self.compensation if undos else None
        return Event(event.name, event.data | ({"compensation": self.compensation.status} if self.compensation else {}))

    def _end(self, stage: Stage, *, uncertain: bool) -> None:
        self.move(stage)
        self.finished_at = time.time()
        self.owner = self.deadline = self.held = None
        self.waiting_for = []
        self.uncertain_outcome = uncertain or bool(self.uncertain_effects)

    def queued_event(self) -> Event:
        return Event("queued", {"status": self.status, "operation": self.operation})

    def waiting_event(self) -> Event:
        """Details that would not fit an event are left to the job view."""
        entries = [wait.view() for wait in self.waiting_for]
        if gateway_json.size(entries) > MAX_EVENT_BYTES:
            entries = [Wait(wait.kind, wait.key).view() for wait in self.waiting_for]
        return Event(self.phase, {"status": self.status, "waiting_for": entries})

    def answered_event(self, wait: Wait) -> Event:
        return Event("answered", {"status": self.status, "kind": wait.kind, "request_id": wait.key})

    def _ending(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "phase": self.phase,
            "uncertain_outcome": self.uncertain_outcome,
            "uncertain_effects": self._listed_effects()[:100],
        }

    def _listed_effects(self) -> list[dict[str, Any]]:
        return [effect.model_dump() for effect in self.uncertain_effects]
