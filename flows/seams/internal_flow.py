"""A base for our own Flow that the user's hooks, console and memory do not see."""

from __future__ import annotations

from typing import Any, ClassVar

from crewai.flow.flow import Flow
from crewai_core.printer import set_suppress_console_output

from crewledger.flows.job import JobState
from crewledger.flows.seams.patching import require_private


class InternalFlow(Flow[JobState]):
    is_crewai_internal: ClassVar[bool] = True
    _skip_auto_memory: ClassVar[bool] = True

    suppress_flow_events: bool = True
    tracing: bool | None = False

    def __init__(self, **fields: Any) -> None:
        set_suppress_console_output(True)
        super().__init__(**fields)

    def adopt(self, state: JobState) -> None:
        """Take a stored state as it is. Given as inputs, it would be copied and validated again."""
        self._state = state

    def _create_initial_state(self) -> JobState:
        return JobState(id="unclaimed")

    def _copy_and_serialize_state(self) -> dict[str, Any]:
        return {"id": self.state.id}


def install() -> None:
    require_private(Flow, "_state")
    for name in ("is_crewai_internal", "_create_initial_state", "_copy_and_serialize_state"):
        getattr(Flow, name)
