"""What an operation is given, and what is done before each."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from crewledger.flows import seams
from crewledger.flows.crew_files import artifacts
from crewledger.flows.crew_files.shared_folders import TRAINING, stop_unless_shared
from crewledger.flows.engine.attempt import Attempt
from crewledger.flows.engine.call_policy import CallPolicy
from crewledger.flows.engine.calls import recorded
from crewledger.flows.engine.calls.effects import tool_call
from crewledger.flows.engine.recovery.undone_elsewhere import stop_if_undone_elsewhere
from crewledger.flows.engine.scopes.control import needs_review
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.engine.scopes.slots import Slots
from crewledger.flows.model.errors import InvalidRequest
from crewledger.flows.registry.entries import Entry, Registry
from crewledger.flows.store.stores import Stores
from crewledger.receipts.support.procedure import drive

_BUDGETS = ("max_tool_calls", "max_tokens", "max_cost")


@dataclass(frozen=True)
class Work:
    #: The root scope of the run.
    scope: Scope
    #: A crew or a Flow that nothing has run yet.
    target: Any
    input: dict[str, Any]
    stores: Stores
    registry: Registry
    slots: Slots

    @property
    def entry(self) -> Entry:
        return self.registry.entry(self.scope.run.job.crew_id)

    def conclude(self, name: str, call_policy: CallPolicy, change: Callable[..., Any], **payload: str) -> Any:
        """Make the operation's own change to a store. As an effect it is fenced, and named if it is cut off."""
        limits = self.scope.run.limits
        # Budgets limit the crew's own calls, and must not stop this last change.
        limits.policy = limits.policy.model_copy(update=dict.fromkeys(_BUDGETS))
        return drive(tool_call(self.scope, name, call_policy, change, (), payload))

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


def _entry_for(scope: Scope, current: Entry) -> Entry:
    """A job finishes on the version that it began on, unless that is gone and a person has accepted the change."""
    job = scope.run.job
    entry = current.at_version(job.version)
    if entry is None and not 0 < job.accepted_through == job.attempt - 1:
        message = (
            f"the job began on version {job.version!r} of {job.crew_id!r}, which the registry no longer has; add it to "
            "the entry's `previous` and resume, or resume with accept_changes to go on with the current code"
        )
        scope.abort(needs_review("ReplayDrift", message))
    entry = entry or current
    with scope.run.lock:
        job.version = entry.version
    return entry


def perform(
    operation: Operation, scope: Scope, given: dict[str, Any], attempt: Attempt, registry: Registry
) -> dict[str, Any]:
    """Build the job's crew or Flow, and run the operation on it."""
    from crewledger.flows.seams.required.crews import adopt_stores

    run, job = scope.run, scope.run.job
    scope.check()
    stop_if_undone_elsewhere(scope)
    entry = _entry_for(scope, registry.entry(job.crew_id))
    registry = registry.with_entry(job.crew_id, entry)
    run.read_only_tools, run.limits.policy = frozenset(entry.read_only), entry.policy
    run.crew_ids = tuple(registry.entries)
    run.limits.requests_per_minute = registry.requests_per_minute
    run.memory.serve(entry.target)
    work = Work(scope, registry.build(job.crew_id), given, attempt.stores, registry, attempt.slots)
    scope.check()
    if job.started_at is None:
        with run.lock:
            job.started_at = time.time()
            run.recorder.emit("started", {"status": job.status, "operation": job.operation})
    adopt_stores(work.target)
    if entry.artifact:
        seams.require_feature(scope, "features.training")
        from crewledger.flows.seams.features.training import guidance

        # Journaled, so that training the crew again does not change the prompts of a job under way.
        read = partial(artifacts.read, work.artifact_path(entry.artifact))
        guidance.set(drive(recorded.call(scope, "memo", "artifact", read)))
    return operation(work)
