"""One call of `durable`: it starts its job or goes on with it, and returns or raises as CrewAI would."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any, NoReturn

from crewledger.flows.api.following import poll_pause, waiting_for_people
from crewledger.flows.engine.recovery.uncertainty import assess
from crewledger.flows.engine.scopes.run import label
from crewledger.flows.model.errors import Conflict, UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.model.views import Job
from crewledger.flows.registry.entries import is_a
from crewledger.flows.runner.async_methods import sleep
from crewledger.flows.runtime import Runtime
from crewledger.flows.script import advice, stored_result, terminal
from crewledger.flows.script.arguments import Arguments
from crewledger.flows.script.one_kickoff import OneKickoff
from crewledger.flows.service.admission import require_nothing_to_review
from crewledger.flows.service.jobs import Jobs


class Call:
    def __init__(self, runtime: Runtime, jobs: Jobs, registry: OneKickoff, state_dir: advice.StateDir) -> None:
        self._runtime, self._jobs, self._registry, self._state_dir = runtime, jobs, registry, state_dir

    def begin(self, crew_id: str, arguments: Arguments, action_id: str, *, reviewed: bool, accept_changes: bool) -> Job:
        """Start the job or recover it. One that had failed is resumed, unless that needs a person's word."""
        try:
            earlier = self._runtime.get(action_id)
        except UnknownId:
            return self._runtime.start(crew_id, arguments.stored, action_id=action_id)
        if earlier.crew_id != crew_id:
            raise Conflict(
                f"action {action_id!r} belongs to {earlier.crew_id!r}, and this is {crew_id!r}; use a new action id, "
                f"or if it is the same one after an edit, durable(..., name={earlier.crew_id!r})"
            )
        if not earlier.content_removed and (names := arguments.names_that_differ(self._runtime.input(action_id))):
            raise Conflict(
                f"action {action_id!r} began with other inputs: they differ in {', '.join(map(repr, names[:10]))}; "
                "pass the same ones to go on with it, or use a new action id"
            )
        job = self._runtime.start(crew_id, arguments.stored, action_id=action_id)
        if job.status != "failed" or job.phase == "rejected" or self._registry.outcome.raised:
            return job
        state = self._jobs.states.get(action_id)
        if not state.can_be_resumed:
            return job
        if not (reviewed or accept_changes or self._may_go_on(state)):
            return job
        try:
            return self._runtime.resume(action_id, accept_changes=accept_changes)
        except Conflict:
            if job.uncertain_effects:
                return job
            raise

    def _may_go_on(self, job: JobState) -> bool:
        """Whether resuming waives nothing. Raises `NeedsReview` where the job's own error would not say why not."""
        with suppress(Conflict):
            require_nothing_to_review(self._jobs, job)
            return True
        reason = assess(self._jobs.records(job), self._jobs.ledger.of_job(job.id)).reason()
        if job.error and job.error.type == "ReplayDrift" and not job.under_review and not reason:
            # The change may have been undone. If not, the job stops at the same place.
            return True
        if job.phase == "needs_review" and (job.uncertain_effects or not job.stopped_by):
            return False
        raise advice.needs_review(job.view(), f"it did not go on, as {reason or 'it had stopped'}", self._state_dir)

    def see_through(self, job: Job) -> Job:
        """Block until the job has ended, asking at the terminal whenever it needs a person."""
        since = time.monotonic()
        while job.status == "running":
            if waiting := waiting_for_people(self._runtime, job):
                self._ask(waiting[0], job)
                since = time.monotonic()
            sleep(poll_pause(time.monotonic() - since))
            job = self._runtime.recover(job.action_id)
        return job

    def result_of(self, job: Job) -> Any:
        if job.status != "completed":
            self._raise_for(job)
        target, returned = self._registry.entry(job.crew_id).target, self._registry.outcome.returned
        state = self._jobs.states.brief(job.action_id)
        result = returned[0] if returned else stored_result.load(state, self._jobs.records(state), target)
        if is_a(target, "Crew"):
            _show_outputs(target, result)
        return result

    def _ask(self, asker: Job, job: Job) -> None:
        """The `asker` is the job, or one beneath it."""
        entry = next(each for each in asker.waiting_for if each["kind"] in ("approval", "feedback"))
        if terminal.can_ask():
            # A notebook that is run without a browser raises NotImplementedError.
            with suppress(EOFError, NotImplementedError):
                # With no registry it only stores the answer, and the job goes on in the caller's own context.
                return terminal.ask(Runtime({}, self._jobs), asker, entry)
        raise advice.needs_answer(asker, job, self._state_dir)

    def _raise_for(self, job: Job) -> NoReturn:
        raised = self._registry.outcome.raised
        if not (raised and job.error and job.error.type == label(type(raised).__name__)):
            raised = None
        if job.error and job.phase == "needs_review":
            raise advice.needs_review(job, job.error.message, self._state_dir) from raised
        raise raised or advice.stopped(job)


def _show_outputs(crew: Any, result: Any) -> None:
    """A kickoff leaves these on the crew. A stored result, or one that a copy of the crew gave, must do so too."""
    if is_a(result, "CrewOutput"):
        crew.usage_metrics = result.token_usage
        if len(result.tasks_output) == len(crew.tasks):
            for task, output in zip(crew.tasks, result.tasks_output, strict=True):
                was_skipped = is_a(task, "ConditionalTask") and not output.raw
                task.output = task.output if was_skipped else output
