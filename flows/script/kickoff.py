"""`durable(crew).kickoff(inputs)`: CrewAI's own kickoff, as a job that goes on when the script is run again."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, cast, overload

from crewledger.flows.api.following import needs_person, poll_pause
from crewledger.flows.api.running import action_id_or_new
from crewledger.flows.engine.recovery.uncertainty import assess
from crewledger.flows.engine.scopes.run import label
from crewledger.flows.engine.scopes.scope import current_scope
from crewledger.flows.model.errors import Conflict, InvalidRequest, RegistryError, UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.model.request import trimmed_id
from crewledger.flows.model.views import Job
from crewledger.flows.registry.entries import Entry, Registry, is_a
from crewledger.flows.runner.async_methods import async_method, sleep
from crewledger.flows.runtime import Runtime
from crewledger.flows.script import advice, stored_result, terminal
from crewledger.flows.script.names import name_of
from crewledger.flows.script.one_kickoff import OneKickoff
from crewledger.flows.service.admission import require_nothing_to_review
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.store.directory import DEFAULT_NAME
from crewledger.receipts import UnstorableValue, codec
from crewledger.receipts.db.database import is_url

if TYPE_CHECKING:
    from crewai import Crew, CrewOutput

Result = TypeVar("Result")


@overload
def durable(
    target: Crew, *, state_dir: advice.StateDir | None = None, name: str | None = None
) -> Durable[CrewOutput]: ...
@overload
def durable(target: Any, *, state_dir: advice.StateDir | None = None, name: str | None = None) -> Durable[Any]: ...
def durable(target: Any, *, state_dir: advice.StateDir | None = None, name: str | None = None) -> Durable[Any]:
    """Make a crew, a Flow, a `@CrewBase`, the class or factory of one, or an `Entry` survive a crash.

    `state_dir` is a folder or a postgresql:// URL; by default, the command line's. `name` is the job's crew id.
    """
    entry = target if isinstance(target, Entry) else Entry(target)
    target = entry.target
    if getattr(target, "is_crew_class", False) and not isinstance(target, type):
        entry = replace(entry, target=target.crew())
    elif not (callable(target) or is_a(target, "Crew") or is_a(target, "Flow")):
        raise RegistryError(
            f"`durable` takes a crew, a Flow, or a class or factory of one, not a {type(target).__name__}"
        )
    where = state_dir or os.environ.get("AIP_CREWAI_DATABASE_URL") or os.environ.get("AIP_CREWAI_STATE_DIR")
    if not is_url(where := where or DEFAULT_NAME):
        where = Path(where).expanduser().absolute()
    return Durable(entry, where, None if name is None else trimmed_id(name, "name"), target)


class Durable(Generic[Result]):
    def __init__(self, entry: Entry, state_dir: advice.StateDir, name: str | None, given: Any) -> None:
        self._entry, self._state_dir, self._name, self._given = entry, state_dir, name, given

    def kickoff(
        self,
        inputs: dict[str, Any] | None = None,
        *,
        action_id: str | None = None,
        resume: bool = False,
        accept_changes: bool = False,
    ) -> Result:
        """Return or raise what the target's own `kickoff` does.

        Called again with the same `action_id`, it goes on where the job stopped, or returns its stored result.
        `resume` says that you have reviewed a stop, and `accept_changes` that the job may go on with changed code.
        """
        if current_scope.get():
            return cast("Result", self._nested().kickoff(inputs))
        inputs = {} if inputs is None else inputs
        stored_inputs = _storable(inputs)
        crew_id, job_id = self._name or name_of(self._given), action_id_or_new(action_id)
        registry = OneKickoff(crew_id, self._entry, job_id, inputs)
        jobs = Jobs.connect(str(self._state_dir)) if is_url(self._state_dir) else Jobs.open(Path(self._state_dir))
        with Runtime(registry, jobs, background=False) as runtime:
            call = _Call(runtime, jobs, registry, self._state_dir)
            if action_id is None:
                terminal.say(f"crewledger: to go on with this run after a crash, pass action_id={job_id!r}")
            job = call.begin(crew_id, stored_inputs, job_id, reviewed=resume, accept_changes=accept_changes)
            return cast("Result", call.result_of(call.see_through(job)))

    async def kickoff_async(
        self,
        inputs: dict[str, Any] | None = None,
        *,
        action_id: str | None = None,
        resume: bool = False,
        accept_changes: bool = False,
    ) -> Result:
        """As `kickoff`. Cancelling the task stops the job as Ctrl-C does."""
        if current_scope.get():
            return cast("Result", await self._nested().kickoff_async(inputs))
        kickoff = async_method(self.kickoff)
        return await kickoff(inputs, action_id=action_id, resume=resume, accept_changes=accept_changes)

    def _nested(self) -> Any:
        """Inside a job every kickoff is durable already, as a part of that job."""
        target = self._entry.target
        return target if is_a(target, "Crew") or is_a(target, "Flow") else Registry({"nested": target}).build("nested")


class _Call:
    def __init__(self, runtime: Runtime, jobs: Jobs, registry: OneKickoff, state_dir: advice.StateDir) -> None:
        self._runtime, self._jobs, self._registry, self._state_dir = runtime, jobs, registry, state_dir

    def begin(self, crew_id: str, inputs: Any, action_id: str, *, reviewed: bool, accept_changes: bool) -> Job:
        """Start the job or recover it. One that had failed is resumed, unless that needs a person's word."""
        try:
            earlier = self._runtime.get(action_id)
        except UnknownId:
            return self._runtime.start(crew_id, inputs, action_id=action_id)
        if earlier.crew_id != crew_id:
            raise Conflict(
                f"action {action_id!r} belongs to {earlier.crew_id!r}, and this is {crew_id!r}; use a new action id, "
                f"or if it is the same one after an edit, durable(..., name={earlier.crew_id!r})"
            )
        job = self._runtime.start(crew_id, inputs, action_id=action_id)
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
            if needs_person(job):
                self._ask(job)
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

    def _ask(self, job: Job) -> None:
        entry = next(each for each in job.waiting_for if each["kind"] in ("approval", "feedback"))
        if terminal.can_ask():
            # A notebook that is run without a browser raises NotImplementedError.
            with suppress(EOFError, NotImplementedError):
                # With no registry it only stores the answer, and the job goes on in the caller's own context.
                return terminal.ask(Runtime({}, self._jobs), job, entry)
        raise advice.needs_answer(job, self._state_dir)

    def _raise_for(self, job: Job) -> NoReturn:
        raised = self._registry.outcome.raised
        if not (raised and job.error and job.error.type == label(type(raised).__name__)):
            raised = None
        if job.error and job.phase == "needs_review":
            raise advice.needs_review(job, job.error.message, self._state_dir) from raised
        raise raised or advice.stopped(job)


def _storable(inputs: dict[str, Any]) -> Any:
    if not isinstance(inputs, dict):
        raise InvalidRequest(f"inputs must be a dict, not a {type(inputs).__name__}")
    try:
        return codec.encode(dict(inputs), "inputs")
    except UnstorableValue as refusal:
        raise InvalidRequest(f"{refusal}; give it to the Flow's constructor, or use register_type") from None


def _show_outputs(crew: Any, result: Any) -> None:
    """A kickoff leaves these on the crew. A stored result, or one that a copy of the crew gave, must do so too."""
    if is_a(result, "CrewOutput"):
        crew.usage_metrics = result.token_usage
        if len(result.tasks_output) == len(crew.tasks):
            for task, output in zip(crew.tasks, result.tasks_output, strict=True):
                task.output = output
