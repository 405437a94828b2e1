"""The steps of the user's Flows. CrewAI decides what runs next, and the journal gives a finished step's result."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from crewai.flow.runtime import Flow

from crewledger.flows.engine.call_policy import call_policy_of
from crewledger.flows.engine.calls import containers
from crewledger.flows.engine.calls.steps import Steps
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.engine.waiter import in_race
from crewledger.flows.seams.patching import around, instead, require_private
from crewledger.flows.seams.required.model_identity import input_files_digest
from crewledger.receipts.support.procedure import Procedure

#: The Flow whose `or_` race started this code. CrewAI ignores errors in any step that a race starts.
_racing: ContextVar[Any] = ContextVar("crewledger_racing", default=None)


def install() -> None:
    require_private(Flow, "_state", "_methods", "_definition")
    Flow._stamp_state_id  # noqa: B018
    around(Flow, "kickoff_async", _kickoff)
    around(Flow, "_execute_racing_listeners", _race)
    instead(Flow, "_execute_method", _execute_method)


def give_state_id(flow: Any, state_id: str) -> None:
    flow._stamp_state_id(state_id)


def _kickoff(scope: Scope, original: Callable[..., Any], flow: Any, /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    body = partial(original, flow, *args, **kwargs)
    # An agent's loop is a Flow too. A streaming kickoff returns a stream, which kicks off again.
    if flow.is_crewai_internal or flow.stream:
        return (yield body)
    inputs = args[0] if args else kwargs.get("inputs")
    files = input_files_digest(1, args, kwargs)
    inner, record = yield from containers.open_kickoff(scope, "flow", flow._definition.name, flow, inputs, files)
    inner.steps = steps = Steps(inner, record)
    return (yield from containers.enter_container(inner, record, partial(steps.run, body)))


def _race(_: Scope, original: Callable[..., Any], flow: Any, /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    token, waiters_token = _racing.set(flow), in_race.set(True)
    try:
        return (yield partial(original, flow, *args, **kwargs))
    finally:
        in_race.reset(waiters_token)
        _racing.reset(token)


def _execute_method(
    scope: Scope,
    original: Callable[..., Any],
    flow: Any,
    name: str,
    method: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if scope.subject is not flow or not isinstance(scope.steps, Steps):
        return original(flow, name, method, *args, **kwargs)
    definition = flow._definition.methods[name]
    return scope.steps.take(
        name,
        flow._methods[name],
        method,
        lambda step: original(flow, name, step, *args, **kwargs),
        resumable=bool(call_policy_of(flow._methods[name]) or call_policy_of(type(flow))),
        # CrewAI persists the state or asks a person right after such a step, so its record must be on disk first.
        save_at_once=bool(flow.persistence or definition.persist or definition.human_feedback),
        may_fail=_racing.get() is flow,
    )
