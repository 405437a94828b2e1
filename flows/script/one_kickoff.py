"""The registry of one `durable` call. It runs the caller's own objects, and keeps what they return or raise."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from crewledger.flows.engine import output
from crewledger.flows.engine.scopes.scope import Scope, current_scope
from crewledger.flows.engine.waiter import Waiter
from crewledger.flows.model.errors import Conflict, InvalidRequest, TooLarge
from crewledger.flows.registry import crew_copy
from crewledger.flows.registry.entries import Entry, Registry, is_a
from crewledger.flows.script import stored_result
from crewledger.flows.script.arguments import Arguments

_lock = threading.Lock()
_flows_running: set[int] = set()


class Outcome:
    """Of the latest attempt in this process."""

    def __init__(self) -> None:
        #: The result, in a list, since None is a result too.
        self.returned: list[Any] = []
        self.raised: BaseException | None = None


class OneKickoff(Registry):
    def __init__(self, crew_id: str, entry: Entry, action_id: str, arguments: Arguments) -> None:
        # A registry refuses a Flow instance, which only one job can run.
        is_instance = is_a(entry.target, "Flow")
        super().__init__({crew_id: type(entry.target) if is_instance else entry})
        self.entries[crew_id] = entry
        self._action_id, self._arguments = action_id, arguments
        self._attributes_before = stored_result.attributes(entry.target)
        self.outcome = Outcome()

    def build(self, crew_id: str) -> Any:
        target, scope = self.entry(crew_id).target, current_scope.get()
        if scope is None or scope.run.job.action_id != self._action_id:
            return type(target)() if is_a(target, "Flow") else super().build(crew_id)
        try:
            return target if is_a(target, "Flow") or is_a(target, "Crew") else super().build(crew_id)
        except BaseException as error:
            self.outcome.raised = error
            raise

    def around_kickoff(
        self, scope: Scope, target: Any, inputs: dict[str, Any], kick_off: Callable[[Any, dict[str, Any]], Any]
    ) -> Any:
        run = scope.run
        if run.job.action_id != self._action_id:
            return kick_off(target, inputs)
        cast(Waiter, run.control.waiter).reason_to_stay = "the script that runs it is waiting"
        self.outcome.returned, self.outcome.raised = [], None
        is_given = target is self.entry(run.job.crew_id).target
        before = self._attributes_before if is_given else stored_result.attributes(target)
        try:
            if target.stream and not is_given:
                raise InvalidRequest("for a stream, give `durable` the crew or Flow itself, not its class or factory")
            result = self._kick_off(scope, target, partial(kick_off, **self._arguments.options))
        except BaseException as error:
            self.outcome.raised = error
            raise
        scope.check()
        stored_result.store(run, target, result, before)
        self.outcome.returned = [result]
        return _as_output(result)

    def _kick_off(self, scope: Scope, target: Any, kick_off: Callable[[Any, dict[str, Any]], Any]) -> Any:
        inputs = self._arguments.inputs()
        if target is not self.entry(scope.run.job.crew_id).target:
            return kick_off(target, inputs)
        if is_a(target, "Crew"):
            with crew_copy.borrowed(target, scope.run.job.id) as crew:
                return kick_off(crew, inputs)
        with _only_user_of(target):
            if scope.run.job.attempt > 1:
                # CrewAI would take what an earlier attempt on this object finished as work to skip.
                target._completed_methods.clear()
            return kick_off(target, inputs)


def _as_output(result: Any) -> Any:
    """The limit on a job's output is for HTTP. A script gets its result from the journal, however large that is."""
    from crewledger.flows.engine.calls.results import describe

    try:
        output.checked(describe(result))
    except TooLarge:
        return "(too large to show; `durable` returns it)"
    return result


@contextmanager
def _only_user_of(flow: Any) -> Iterator[None]:
    with _lock:
        if id(flow) in _flows_running:
            raise Conflict("this Flow object is being run already; make one for each kickoff, or pass its class")
        _flows_running.add(id(flow))
    try:
        yield
    finally:
        _flows_running.discard(id(flow))
