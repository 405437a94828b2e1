"""A base for our own Flow that the user's hooks, listeners, console and memory do not see."""

from __future__ import annotations

from contextlib import closing
from typing import Any, ClassVar

from crewai.flow.flow import Flow
from crewai_core.printer import set_suppress_console_output

from crewledger.flows.model.job import JobState
from crewledger.flows.seams.patching import require_private
from crewledger.flows.seams.required.inline_loop import InlineLoop, run_flow


class InternalFlow(Flow[JobState]):
    is_crewai_internal: ClassVar[bool] = True
    _skip_auto_memory: ClassVar[bool] = True

    suppress_flow_events: bool = True
    tracing: bool | None = False
    #: Keeps CrewAI from emitting the event for a finished Flow.
    defer_trace_finalization: bool = True

    def __init__(self, **fields: Any) -> None:
        set_suppress_console_output(True)
        super().__init__(**fields)
        # A Flow that counts its own tokens listens on the bus, and waits for every other job's handlers.
        self._usage_aggregation_handler = _count_nothing

    def kickoff(self) -> Any:  # type: ignore[override]
        return run_flow(self.kickoff_async())

    def adopt(self, state: JobState) -> None:
        """Take a stored state as it is. Given as inputs, it would be copied and validated again."""
        self._state = state

    async def _open_flow_scope(self, inputs: dict[str, Any] | None) -> bool:
        return False

    def _create_initial_state(self) -> JobState:
        return JobState(id="unclaimed")

    def _copy_and_serialize_state(self) -> dict[str, Any]:
        return {"id": self.state.id}


def _count_nothing(*_: object) -> None:
    pass


def install() -> None:
    with closing(InlineLoop()) as loop:
        loop.has_other_work()
    require_private(Flow, "_state", "_usage_aggregation_handler")
    for name in ("is_crewai_internal", "_open_flow_scope", "_create_initial_state", "_copy_and_serialize_state"):
        getattr(Flow, name)
