"""The steps of the user's Flows. CrewAI still decides what runs next; a finished step just answers from the journal."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from contextvars import ContextVar
from functools import partial
from itertools import filterfalse
from typing import Any

from crewai.flow.flow import Flow as PublicFlow
from crewai.flow.runtime import Flow

from crewledger.flows.replay import calls
from crewledger.flows.replay.conduct import conduct_of
from crewledger.flows.replay.scope import Scope, current_scope
from crewledger.flows.replay.steps import Steps
from crewledger.flows.replay.writes import Holder
from crewledger.flows.seams import held_objects
from crewledger.flows.seams.model_identity import input_files_digest
from crewledger.flows.seams.patching import around, instead, require_private
from crewledger.receipts.procedure import Procedure

_CREWAI_ATTRIBUTES = {*PublicFlow.model_fields, *PublicFlow.__private_attributes__, "_flow_post_init_done"}
# `Flow.ask` adds to this inside a step, so it is put back like the user's own attributes.
_CREWAI_ATTRIBUTES.remove("_input_history")

#: The Flow in whose race this code runs. CrewAI ignores the errors of all that a race sets off.
_racing: ContextVar[Any] = ContextVar("crewledger_racing", default=None)


def install() -> None:
    require_private(Flow, "_state", "_methods", "_definition")
    Flow._stamp_state_id  # noqa: B018
    around(Flow, "kickoff_async", _kickoff)
    around(Flow, "_execute_racing_listeners", _race)
    instead(Flow, "_execute_method", _execute_method)
    read_state = vars(Flow)["state"].fget

    def state(flow: Any) -> Any:
        if scope := current_scope.get():
            for holder in scope.holders:
                if holder.windows and getattr(holder.values, "flow", None) is flow:
                    holder.touch(scope)
        return read_state(flow)

    Flow.state = property(state)  # type: ignore[method-assign, assignment]


def give_state_id(flow: Any, state_id: str) -> None:
    flow._stamp_state_id(state_id)


class _Values(MutableMapping[str, Any]):
    """A Flow's state, and the attributes that are the user's."""

    def __init__(self, flow: Any) -> None:
        self.flow = flow

    def __iter__(self) -> Iterator[str]:
        names = (*vars(self.flow), *self.flow.__pydantic_private__)
        return iter(["state", *filterfalse(_CREWAI_ATTRIBUTES.__contains__, names)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        return self._home(name)["_state" if name == "state" else name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._home(name)["_state" if name == "state" else name] = value

    def __delitem__(self, name: str) -> None:
        del self._home(name)[name]

    def _home(self, name: str) -> dict[str, Any]:
        private = name == "state" or name in self.flow.__private_attributes__
        return self.flow.__pydantic_private__ if private else vars(self.flow)  # type: ignore[no-any-return]


def _kickoff(scope: Scope, original: Callable[..., Any], flow: Any, /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    body = partial(original, flow, *args, **kwargs)
    # An agent's loop is a Flow too. A streaming kickoff returns a stream, which kicks off again.
    if flow.is_crewai_internal or flow.stream:
        return (yield body)
    inputs = args[0] if args else kwargs.get("inputs")
    files = input_files_digest(1, args, kwargs)
    inner, record = yield from calls.open_kickoff(scope, "flow", flow._definition.name, flow, inputs, files)
    tools = held_objects.of_flow(inner, flow, flow._methods.values())
    inner.steps = steps = Steps(inner, record, Holder(_Values(flow), flow), tools)

    async def run() -> Any:
        result = await body()
        steps.close()
        return result

    return (yield from calls.enter_container(inner, record, run))


def _race(_: Scope, original: Callable[..., Any], flow: Any, /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    token = _racing.set(flow)
    try:
        return (yield partial(original, flow, *args, **kwargs))
    finally:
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
    if scope.subject is not flow or scope.steps is None:
        return original(flow, name, method, *args, **kwargs)
    definition = flow._definition.methods[name]
    return scope.steps.take(
        name,
        method,
        lambda step: original(flow, name, step, *args, **kwargs),
        resumable=bool(conduct_of(flow._methods[name]) or conduct_of(type(flow))),
        # What follows the step at once shows the world that it has finished.
        save_at_once=bool(flow.persistence or definition.persist or definition.human_feedback),
        may_fail=_racing.get() is flow,
    )
