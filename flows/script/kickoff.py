"""`durable(crew).kickoff(inputs)`: CrewAI's own kickoff, as a job that goes on when the script is run again."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar, cast, overload

from typing_extensions import Unpack

from crewledger.flows.api.running import action_id_or_new
from crewledger.flows.engine.scopes.scope import current_scope
from crewledger.flows.model.errors import InvalidRequest, RegistryError
from crewledger.flows.model.request import trimmed_id
from crewledger.flows.registry.entries import Entry, Registry, is_a
from crewledger.flows.runner.async_methods import async_method
from crewledger.flows.runtime import Runtime
from crewledger.flows.script import advice, terminal
from crewledger.flows.script.arguments import Arguments
from crewledger.flows.script.call import Call
from crewledger.flows.script.names import name_of
from crewledger.flows.script.one_kickoff import OneKickoff
from crewledger.flows.script.stand_in import StandIn, call_stock
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.store.directory import DEFAULT_NAME
from crewledger.receipts.db.database import is_url

if TYPE_CHECKING:
    from crewai import Crew, CrewOutput

Result = TypeVar("Result")
Values = Mapping[str, Any] | None


class JobKeywords(TypedDict, total=False):
    #: Names the job. Called again with the same one, a kickoff goes on where it stopped, or returns its stored result.
    action_id: str | None
    #: Says that you have reviewed a stop.
    resume: bool
    #: Lets the job go on with changed code.
    accept_changes: bool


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
    elif not (callable(target) or _is_built(target)):
        raise RegistryError(
            f"`durable` takes a crew, a Flow, or a class or factory of one, not a {type(target).__name__}"
        )
    where = state_dir or os.environ.get("AIP_CREWAI_DATABASE_URL") or os.environ.get("AIP_CREWAI_STATE_DIR")
    if not is_url(where := where or DEFAULT_NAME):
        where = Path(where).expanduser().absolute()
    return Durable(entry, where, None if name is None else trimmed_id(name, "name"), target)


class Durable(Generic[Result]):
    """Has the kickoff methods of its target. Each returns or raises what the target's own does."""

    def __init__(self, entry: Entry, state_dir: advice.StateDir, name: str | None, given: Any) -> None:
        self._entry, self._state_dir, self._name, self._given = entry, state_dir, name, given

    def kickoff(
        self,
        inputs: Values = None,
        input_files: Values = None,
        *,
        restore_from_state_id: str | None = None,
        **keywords: Unpack[JobKeywords],
    ) -> Result:
        arguments = Arguments(inputs, input_files=input_files, restore_from_state_id=restore_from_state_id)
        if current_scope.get():
            # Inside a job every kickoff is durable already, as a part of that job.
            return cast("Result", self._built().kickoff(inputs, **arguments.options))
        if self._streams():
            return cast("Result", call_stock("kickoff", self._stand_in(arguments, keywords)))
        return self._run(arguments, **keywords)

    async def kickoff_async(
        self,
        inputs: Values = None,
        input_files: Values = None,
        *,
        restore_from_state_id: str | None = None,
        **keywords: Unpack[JobKeywords],
    ) -> Result:
        """Cancelling the task stops the job as Ctrl-C does."""
        arguments = Arguments(inputs, input_files=input_files, restore_from_state_id=restore_from_state_id)
        if current_scope.get():
            return cast("Result", await self._built().kickoff_async(inputs, **arguments.options))
        if self._streams():
            # These two await the job, where a crew's `kickoff_async` has a thread that could not be cancelled.
            method = "akickoff" if is_a(self._entry.target, "Crew") else "kickoff_async"
            return cast("Result", await call_stock(method, self._stand_in(arguments, keywords)))
        return await async_method(self._run)(arguments, **keywords)

    def kickoff_for_each(
        self, inputs: Iterable[Values], input_files: Values = None, **keywords: Unpack[JobKeywords]
    ) -> list[Result]:
        """Each input has a job of its own, whose action id ends in `.0`, `.1` and so on."""
        return cast("list[Result]", self._for_each("kickoff_for_each", inputs, input_files, keywords))

    async def kickoff_for_each_async(
        self, inputs: Iterable[Values], input_files: Values = None, **keywords: Unpack[JobKeywords]
    ) -> list[Result]:
        return cast("list[Result]", await self._for_each("kickoff_for_each_async", inputs, input_files, keywords))

    akickoff = kickoff_async
    akickoff_for_each = kickoff_for_each_async

    def _run(
        self, arguments: Arguments, *, action_id: str | None = None, resume: bool = False, accept_changes: bool = False
    ) -> Result:
        crew_id, job_id = self._name or name_of(self._given), _given_or_announced(action_id)
        registry = OneKickoff(crew_id, self._entry, job_id, arguments)
        jobs = Jobs.connect(str(self._state_dir)) if is_url(self._state_dir) else Jobs.open(Path(self._state_dir))
        with Runtime(registry, jobs, background=False) as runtime:
            call = Call(runtime, jobs, registry, self._state_dir)
            job = call.begin(crew_id, arguments, job_id, reviewed=resume, accept_changes=accept_changes)
            return cast("Result", call.result_of(call.see_through(job)))

    def _streams(self) -> bool:
        return _is_built(self._entry.target) and bool(self._entry.target.stream)

    def _stand_in(self, arguments: Arguments, keywords: JobKeywords) -> StandIn:
        def run(*_: Any, **__: Any) -> Result:
            return self._run(arguments, **keywords)

        return StandIn(self._entry.target, kickoff=run, kickoff_async=async_method(run), akickoff=async_method(run))

    def _for_each(self, method: str, inputs: Iterable[Values], input_files: Values, keywords: JobKeywords) -> Any:
        if not is_a(crew := self._built(), "Crew"):
            raise InvalidRequest(f"only a crew has {method}; kick off a new Flow for each input")
        files = [input_files] if input_files else []
        if current_scope.get():
            return getattr(crew, method)(inputs, *files)
        action_id, numbers = _given_or_announced(keywords.get("action_id")), count()

        def copy() -> StandIn:
            entry = replace(self._entry, target=crew.copy())
            item: Durable[Result] = Durable(entry, self._state_dir, self._name, self._given)
            own: JobKeywords = {**keywords, "action_id": f"{action_id}.{next(numbers)}"}
            return StandIn(
                entry.target, kickoff=partial(item.kickoff, **own), kickoff_async=partial(item.kickoff_async, **own)
            )

        return call_stock(method, StandIn(crew, copy=copy), list(inputs), *files)

    def _built(self) -> Any:
        target = self._entry.target
        return target if _is_built(target) else Registry({"target": target}).build("target")


def _is_built(target: Any) -> bool:
    return is_a(target, "Crew") or is_a(target, "Flow")


def _given_or_announced(action_id: str | None) -> str:
    job_id = action_id_or_new(action_id)
    if action_id is None:
        terminal.say(f"crewledger: to go on with this run after a crash, pass action_id={job_id!r}")
    return job_id
