"""CrewAI derives a pydantic class for the state of each Flow and each agent's loop. In a job it does so once.

Each is an attribute of this module, named after the declared class. That lets the codec find the class of a stored
state in a process that has not derived it yet.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

from crewai.flow.runtime import Flow, FlowState
from pydantic import BaseModel

from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import instead
from crewledger.receipts import codec

_PREFIX = "StateWithId of "
_create_stock = Flow._create_initial_state


def install() -> None:
    Flow._create_default_extension_state  # noqa: B018
    instead(Flow, "_create_initial_state", _create)


def __getattr__(name: str) -> type:
    if not name.startswith(_PREFIX):
        raise AttributeError(name)
    declared = codec.find_class(name.removeprefix(_PREFIX).replace("/", "."), BaseModel)
    if not _derived_from(declared):
        flow = SimpleNamespace(
            initial_state=None, _initial_state_t=declared, _create_default_extension_state=lambda: None
        )
        _create(None, _create_stock, flow)
    return _derived_from(declared)[0]


@lru_cache(maxsize=256)
def _derived_from(declared: type) -> list[type[BaseModel]]:
    """Holds the class that CrewAI derived, once it has."""
    return []


def _create(_: Scope | None, original: Callable[[Any], Any], flow: Any) -> Any:
    declared: Any = getattr(flow, "_initial_state_t", None)
    needs_id = isinstance(declared, type) and issubclass(declared, BaseModel) and not issubclass(declared, FlowState)
    if not needs_id or flow.initial_state is not None:
        return original(flow)
    if (state := flow._create_default_extension_state()) is not None:
        return state
    if not (derived := _derived_from(declared)):
        state = original(flow)
        kind = type(state)
        kind.__module__, kind.__qualname__ = __name__, _PREFIX + codec.class_name(declared).replace(".", "/")
        derived.append(kind)
        return state
    state = derived[0]()
    if not getattr(state, "id", None):
        object.__setattr__(state, "id", str(uuid4()))
    return state
