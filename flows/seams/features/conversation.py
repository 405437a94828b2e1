"""The private parts of a conversational Flow that a turn needs. Nothing is patched."""

from __future__ import annotations

from typing import Any

from crewai import Flow

from crewledger.flows.seams.patching import require_private


def install() -> None:
    for name in ("_is_conversational_enabled", "_is_public_turn_result", "handle_turn", "finalize_session_traces"):
        getattr(Flow, name)
    require_private(Flow, "_state", "_skip_persistence_restore")


def is_conversational(flow: Any) -> bool:
    return bool(flow._is_conversational_enabled())


def set_state(flow: Any, values: dict[str, Any]) -> None:
    """Give the Flow the state that its turn begins with, and keep it from loading another from `@persist`."""
    flow._state = type(flow.state).model_validate(dict(flow.state) | values, by_name=True)
    flow._skip_persistence_restore = True


def keep_private_results_private(flow: Any) -> None:
    """CrewAI knows a result that a step has recorded as private by its identity, which a replayed text has lost."""

    def is_public(result: Any) -> bool:
        return result not in flow._turn_recorded_results and bool(type(flow)._is_public_turn_result(flow, result))

    vars(flow)["_is_public_turn_result"] = is_public
