"""Crash tests for your own crews and Flows. Importing this does not import CrewAI; using `ScriptedModel` does."""

from typing import TYPE_CHECKING, Any

from crewledger.flows.testing.clock import Clock
from crewledger.flows.testing.observed_effects import happened
from crewledger.flows.testing.report import Outcome, Report, SweepError, SweepFailed
from crewledger.flows.testing.script import call
from crewledger.flows.testing.sweeping import sweep
from crewledger.flows.testing.trial import review

if TYPE_CHECKING:
    from crewledger.flows.testing.model import ScriptedModel

__all__ = [
    "Clock",
    "Outcome",
    "Report",
    "ScriptedModel",
    "SweepError",
    "SweepFailed",
    "call",
    "happened",
    "review",
    "sweep",
]


def __getattr__(name: str) -> Any:
    if name == "ScriptedModel":
        from crewledger.flows.testing.model import ScriptedModel

        return ScriptedModel
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
