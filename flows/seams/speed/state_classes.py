"""CrewAI derives a pydantic class for the state of each Flow and each agent's loop. In a run it does so once."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any
from uuid import uuid4

from crewai.flow.runtime import Flow, FlowState
from pydantic import BaseModel

from crewledger.flows.replay.scope import Scope
from crewledger.flows.seams.patching import instead


def install() -> None:
    Flow._create_default_extension_state  # noqa: B018
    instead(Flow, "_create_initial_state", _create)


@lru_cache(maxsize=256)
def _derived_from(declared: type) -> list[type[BaseModel]]:
    """Holds the class that CrewAI derived, once it has."""
    return []


def _create(_: Scope, original: Callable[[Any], Any], flow: Any) -> Any:
    declared = getattr(flow, "_initial_state_t", None)
    needs_id = isinstance(declared, type) and issubclass(declared, BaseModel) and not issubclass(declared, FlowState)
    if not needs_id or flow.initial_state is not None:
        return original(flow)
    if (state := flow._create_default_extension_state()) is not None:
        return state
    if not (derived := _derived_from(declared)):
        state = original(flow)
        derived.append(type(state))
        return state
    state = derived[0]()
    if not getattr(state, "id", None):
        object.__setattr__(state, "id", str(uuid4()))
    return state
