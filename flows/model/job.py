"""A job's state, which is also the state of its action Flow, and the changes that are made to it."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass
from typing import Any

from crewledger.flows.model import gateway_json
from crewledger.flows.model.compensation import Cause, Compensation, Undo
from crewledger.flows.model.event_size import MAX_EVENT_BYTES, within_frame
from crewledger.flows.model.job_fields import JobFields
from crewledger.flows.model.phases import (
    REOPENED_TO_UNDO,
    TRANSITIONS,
    IllegalTransition,
    Stage,
    status_and_phase,
)
from crewledger.flows.model.views import JobError, UncertainEffect
from crewledger.flows.model.waits import Wait, phase_of


@dataclass(frozen=True)
class Event:
    """An entry of a job's event log, before it has its number."""

    name: str
    data: dict[str, Any]


class JobState(JobFields):
    def move(self, stage: Stage) -> None:
        """Change the status and the phase, if the transition table allows that."""
        reopens = self.compensation and stage == "queued" and self.stage in REOPENED_TO_UNDO
        if stage != self.stage and stage not in TRANSITIONS[self.stage] and not reopens:
            raise IllegalTransition(f"job {self.action_id!r} cannot go from {self.stage} to {stage}")
        vars(self).update(zip(("status", "phase"), status_and_phase(stage), strict=True))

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
        self.output = output | {"uncertain_effects": self._listed_effects()}
        return Event("completed", within_frame(self.output))

    def fail(self, error: JobError, stage: Stage = "failed", *, uncertain: bool = False) -> Event:
        self.error = error
        if self.ends_for_good(stage) and self.undoable and not self.compensation:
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
            # An undone job is not resumed, so its error no longer advises that.
            final = {"resumable": False, "message": re.sub(r"; (a )?resume .*", "", self.error.message)}
            event = self.fail(self.error.model_copy(update=final if undos else {}), cause, uncertain=self.cut_off)
        self.compensation = self.compensation if undos else None
        return Event(event.name, event.data | ({"compensation": self.compensation.status} if self.compensation else {}))

    def _end(self, stage: Stage, *, uncertain: bool) -> None:
        self.move(stage)
        self.finished_at = time.time()
        self.owner = self.deadline = self.held = None
        self.waiting_for = []
        self.cut_off, self.uncertain_outcome = uncertain, uncertain or bool(self.uncertain_effects)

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
