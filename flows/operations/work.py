"""What an operation is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from crewledger.flows.crew_files import artifacts
from crewledger.flows.crew_files.shared_folders import TRAINING, stop_unless_shared
from crewledger.flows.engine import calls
from crewledger.flows.engine.conduct import Conduct
from crewledger.flows.engine.effects import tool_call
from crewledger.flows.engine.scope import Scope
from crewledger.flows.model.errors import InvalidRequest
from crewledger.flows.operations.slots import Slots
from crewledger.flows.registry.entries import Entry, Registry
from crewledger.flows.service.jobs import Jobs
from crewledger.receipts.procedure import drive

_BUDGETS = ("max_tool_calls", "max_tokens", "max_cost")


@dataclass(frozen=True)
class Work:
    #: The root scope of the run.
    scope: Scope
    #: A crew or a Flow that nothing has run yet.
    target: Any
    input: dict[str, Any]
    jobs: Jobs
    registry: Registry
    slots: Slots

    @property
    def entry(self) -> Entry:
        return self.registry.entry(self.scope.run.job.crew_id)

    def perform(self, operation: Operation) -> dict[str, Any]:
        from crewledger.flows.seams.crews import adopt_stores
        from crewledger.flows.seams.training_files import guidance

        adopt_stores(self.target)
        if name := self.entry.artifact:
            # Journaled, so that training the crew again does not change the prompts of a job under way.
            read = partial(artifacts.read, self.artifact_path(name))
            guidance.set(drive(calls.recorded(self.scope, "memo", "artifact", read)))
        return operation(self)

    def conclude(self, name: str, conduct: Conduct, change: Callable[..., Any], **payload: str) -> Any:
        """Make the operation's own change to a store. As an effect it is fenced, and named if it is cut off."""
        limits = self.scope.run.limits
        # Budgets bound the crew, whose work is over.
        limits.policy = limits.policy.model_copy(update=dict.fromkeys(_BUDGETS))
        return drive(tool_call(self.scope, name, conduct, change, (), payload))

    def artifact_path(self, name: str) -> Path:
        path = self.registry.artifact_path(name)
        stop_unless_shared(self.scope, TRAINING, path.parent)
        return path

    def target_for(self, index: int) -> Any:
        """A run changes its crew or Flow, so each item of a job has its own."""
        return self.registry.build(self.scope.run.job.crew_id) if index else self.target

    def crew(self) -> Any:
        """The target of an operation that Flows do not have."""
        from crewai import Crew

        if not isinstance(self.target, Crew):
            job = self.scope.run.job
            raise InvalidRequest(f"the {job.operation} operation needs a crew, and {job.crew_id!r} is a Flow")
        return self.target

    def usage(self) -> dict[str, Any]:
        return {"token_usage": self.scope.run.job.usage.model_dump()}


Operation = Callable[[Work], dict[str, Any]]
