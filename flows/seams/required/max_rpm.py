"""CrewAI counts `max_rpm` in one object of one job, and sleeps through a cancel. Model calls count it in the store."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from crewai.agents.agent_builder.base_agent import BaseAgent
from crewai.utilities.rpm_controller import RPMController

from crewledger.flows.engine.calls.rate_limits import MaxRpm
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import instead, require_private
from crewledger.flows.store.records import USER_CODE

#: The limit of the agent that works in a scope, for those of its calls that name no agent, such as a summary.
_in_force: WeakKeyDictionary[Scope, MaxRpm] = WeakKeyDictionary()


def install() -> None:
    require_private(BaseAgent, "_rpm_controller", "_original_role")
    instead(RPMController, "check_or_wait", _check_or_wait)


def max_rpm_of(scope: Scope, agent: Any) -> MaxRpm | None:
    """An agent without a limit of its own has its crew's."""
    if not (controller := getattr(agent, "_rpm_controller", None)) or controller.max_rpm is None:
        return _in_force.get(scope)
    owner = (
        f"agent {agent._original_role or agent.role}" if agent.max_rpm else f"crew {getattr(agent.crew, 'name', '')}"
    )
    max_rpm = MaxRpm(owner, controller.max_rpm)
    if scope.kind not in USER_CODE:
        _in_force[scope] = max_rpm
    return max_rpm


def _check_or_wait(scope: Scope, original: Callable[..., bool], controller: RPMController) -> bool:
    # A controller that the user's code calls by itself may limit anything.
    if scope.kind in USER_CODE or controller.max_rpm is None:
        return original(controller)
    _in_force.setdefault(scope, MaxRpm("executor", controller.max_rpm))
    return True
