"""Records the user's functions that a crew calls: kickoff hooks, task and step callbacks, guardrails and conditions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from crewai import Crew, Task, lite_agent, task
from crewai.agent import core
from crewai.agents.agent_executor import AgentExecutor
from crewai.tasks.conditional_task import ConditionalTask

from crewledger.flows.engine.call_policy import call_policy_of
from crewledger.flows.engine.calls import recorded
from crewledger.flows.engine.memory.watch import Code
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import instead, wrapped
from crewledger.receipts.support.procedure import Procedure

_HELD_BY: tuple[tuple[Any, tuple[str, ...], tuple[str, ...]], ...] = (
    (Crew, ("kickoff", "akickoff"), ("before_kickoff_callbacks", "after_kickoff_callbacks", "task_callback")),
    (Task, ("execute_sync", "execute_async", "aexecute_sync"), ("callback",)),
    (ConditionalTask, ("should_execute",), ("condition",)),
    (AgentExecutor, ("invoke", "invoke_async"), ("step_callback",)),
)


def install() -> None:
    for owner, methods, fields in _HELD_BY:
        for field in fields:
            owner.model_fields[field]
        for method in methods:
            instead(owner, method, functools.partial(_wrap_fields, fields))
    for module in (task, core, lite_agent):
        instead(module, "process_guardrail", _wrap_guardrail)


class _Recorded:
    """Wraps a callback so that a job records its calls. It equals the callback, because CrewAI compares callbacks."""

    def __init__(self, callback: Callable[..., Any]) -> None:
        functools.update_wrapper(self, callback, updated=())
        self.crewledger_callback = callback
        self._call = wrapped(callback, _record)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """User code may read a callable object back from its task, as in `task.callback.results`."""
        if name.startswith("__") or "crewledger_callback" not in vars(self):
            raise AttributeError(name)
        return getattr(self.crewledger_callback, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.crewledger_callback == (other.crewledger_callback if isinstance(other, _Recorded) else other))

    def __hash__(self) -> int:
        return hash(self.crewledger_callback)


def _recorded(callback: Any) -> Any:
    if isinstance(callback, list):
        return [_recorded(each) for each in callback]
    # CrewAI's own guardrail classes only call models.
    if callback is None or isinstance(callback, _Recorded) or type(callback).__module__.startswith("crewai.tasks"):
        return callback
    # The hook that @CrewBase adds closes this process's MCP client, so it must run in every attempt.
    # The evaluator of Crew.test() only calls a model, and collects its scores again from the recorded answers.
    module = getattr(_unbound(callback)[0], "__module__", None)
    if module in ("crewai.project.crew_base", "crewai.utilities.evaluators.crew_evaluator_handler"):
        return callback
    return _Recorded(callback)


def _wrap_fields(
    fields: tuple[str, ...], _: Scope, original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any
) -> Any:
    vars(owner).update({field: _recorded(getattr(owner, field)) for field in fields})
    return original(owner, *args, **kwargs)


def _wrap_guardrail(_: Scope, original: Callable[..., Any], /, *, guardrail: Any, **kwargs: Any) -> Any:
    return original(guardrail=_recorded(guardrail), **kwargs)


def _record(scope: Scope, callback: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    function, owner = _unbound(callback)
    roots = {"self": function if owner is None and not inspect.isroutine(function) else owner, "function": function}
    return recorded.call(
        scope,
        "callback",
        getattr(function, "__name__", type(function).__name__),
        functools.partial(callback, *args, **kwargs),
        resumable=bool(call_policy_of(function) or call_policy_of(owner)),
        code=Code(function, {name: root for name, root in roots.items() if root is not None}, dict(enumerate(args))),
    )


def _unbound(callback: Callable[..., Any]) -> tuple[Any, Any]:
    """The user's own function and its object. @CrewBase hides both in a closure."""
    if getattr(callback, "__name__", "") == "bound_callback" and callback.__module__.startswith("crewai."):
        hidden = inspect.getclosurevars(callback).nonlocals
        return hidden["hook"], hidden["instance"]
    return callback, getattr(callback, "__self__", None)
