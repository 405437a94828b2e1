"""CrewAI inspects every step of each new Flow, and asks every listener after each step. In a job it is spared both."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, wraps
from types import SimpleNamespace
from typing import Any
from weakref import finalize

from crewai.flow.flow_wrappers import FlowMethod
from crewai.flow.runtime import Flow, _condition_satisfied, _iter_condition_events

from crewledger.flows.engine.scopes.scope import current_scope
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
    bind = FlowMethod.__get__

    def bind_step(method: Any, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not (current_scope.get() or InternalFlow in type(instance).__mro__):
            return bind(method, instance, owner)
        bound = object.__new__(type(method))
        bound.__dict__ = _bound_attributes(bind, method) | {"_instance": instance, "__self__": instance}
        return bound

    replace(FlowMethod, "__get__", wraps(bind)(bind_step))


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


# Not a weak mapping: a step that calls `super()` refers to its class, so a class made for each job would never go.
@lru_cache(maxsize=1024)
def _bound_attributes(bind: Callable[..., Any], method: Any) -> dict[str, Any]:
    return dict(vars(bind(method, object())))
