"""CrewAI inspects every step of each new Flow, and asks every listener after each step. In a job it is spared both."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any
from weakref import finalize

from crewai.agents.agent_executor import AgentExecutor
from crewai.flow.flow_wrappers import FlowMethod
from crewai.flow.runtime import Flow, _condition_satisfied, _iter_condition_events

from crewledger.flows.engine.scopes.scope import Scope, current_scope
from crewledger.flows.seams.patching import instead, replace, require_parameters, require_private
from crewledger.flows.seams.required.internal_flow import InternalFlow

#: The listeners that an event can trigger, by its name and whether they are routers.
_Index = dict[tuple[str, bool], list[Any]]

_find_among_all = Flow._find_triggered_methods
_indexes: dict[int, _Index | None] = {}


def install() -> None:
    require_private(Flow, "_definition", "_fired_or_listeners")
    require_parameters(_find_among_all, "self", "trigger_method", "router_only")
    Flow._listener_methods, Flow._condition_met  # noqa: B018
    instead(Flow, "_find_triggered_methods", lambda _, __, *args, **kwargs: _find_triggered(*args, **kwargs))
    # The action Flow runs outside any scope.
    replace(InternalFlow, "_find_triggered_methods", _find_triggered)
    instead(FlowMethod, "__get__", _bind)
    look_up = Flow.__getattr__  # type: ignore[attr-defined]
    # A private attribute of the user's may be a descriptor, which only pydantic knows how to read.
    crewais_own = {*Flow.__private_attributes__, *AgentExecutor.__private_attributes__}

    # Pydantic takes a microsecond to find a private attribute, and a step reads thirty.
    def read_private(flow: Any, name: str) -> Any:
        if name in crewais_own and current_scope.get():
            private = getattr(flow, "__pydantic_private__", None)
            if private and name in private:
                return private[name]
        return look_up(flow, name)

    replace(Flow, "__getattr__", read_private)


def _find_triggered(flow: Any, trigger_method: Any, router_only: bool) -> Any:
    """CrewAI's own search, shown only the listeners that name the trigger."""
    private = flow.__pydantic_private__
    key = id(definition := private["_definition"])
    if key not in _indexes:
        finalize(definition, _indexes.pop, key, None)
        _indexes[key] = _index(flow)
    if (index := _indexes[key]) is None:
        return _find_among_all(flow, trigger_method, router_only)
    if not (listeners := index.get((str(trigger_method), router_only))):
        return []
    narrowed: Any = SimpleNamespace(
        _listener_methods=listeners.__iter__,
        _fired_or_listeners=private["_fired_or_listeners"],
        _condition_met=flow._condition_met,
    )
    return _find_among_all(narrowed, trigger_method, router_only)


def _index(flow: Any) -> _Index | None:
    index: _Index = defaultdict(list)
    for listener in flow._listener_methods():
        _, method, condition = listener
        if _condition_satisfied(condition, set()):
            # An empty `and` is triggered by everything.
            return None
        for event in set(_iter_condition_events(condition)):
            index[event, method.router].append(listener)
    return dict(index)


def _bind(_: Scope, original: Callable[..., Any], method: Any, instance: Any, owner: type | None = None) -> Any:
    if instance is None:
        return method
    bound = object.__new__(type(method))
    bound.__dict__ = _bound_attributes(original, method) | {"_instance": instance, "__self__": instance}
    return bound


# Not a weak mapping: a step that calls `super()` refers to its class, so a class made for each job would never go.
@lru_cache(maxsize=1024)
def _bound_attributes(bind: Callable[..., Any], method: Any) -> dict[str, Any]:
    return dict(vars(bind(method, object())))
