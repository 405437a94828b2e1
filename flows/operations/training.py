"""`train`: run a crew several times with feedback on each answer, and keep what its agents learn as an artifact."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from crewledger.flows import seams
from crewledger.flows.crew_files import artifacts
from crewledger.flows.engine.call_policy import CallPolicy
from crewledger.flows.model import gateway_json
from crewledger.flows.model.errors import Conflict
from crewledger.flows.operations.work import Work
from crewledger.flows.registry.crew_copy import fresh_copy
from crewledger.receipts import NotApplied


def train(work: Work) -> dict[str, Any]:
    seams.require_feature(work.scope, "features.training")
    seams.require_feature(work.scope, "features.task_feedback")
    from crewledger.flows.seams.features.task_feedback import trainer
    from crewledger.flows.seams.features.training import train_in_memory

    # Training changes the tasks and agents that it is given.
    crew = fresh_copy(work.crew())
    name, iterations = work.input["artifact_name"], work.input["n_iterations"]
    path = work.artifact_path(name)
    crew.stream = False
    trainer.set(work.entry.feedback)
    learned = gateway_json.coerce(train_in_memory(crew, iterations, work.input.get("inputs") or {}))
    file = _publish(work, path, learned)
    return {"status": "completed", "artifact_name": name, "n_iterations": iterations, **file, **work.usage()}


def _publish(work: Work, path: Path, learned: artifacts.Guidance) -> Any:
    def landed() -> dict[str, Any]:
        if file := artifacts.described_if_holding(path, learned):
            return file
        raise NotApplied("the artifact is not in place")

    def publish(artifact_name: str) -> dict[str, Any]:
        try:
            return artifacts.publish(path, learned)
        except OSError as error:
            if artifacts.described_if_holding(path, learned):
                raise
            raise NotApplied(error.strerror) from error

    try:
        return work.conclude(
            "publish_artifact", CallPolicy("effect", reconcile=landed), publish, artifact_name=path.name
        )
    except NotApplied as refusal:
        raise Conflict(f"the artifact {path.name!r} cannot be written ({refusal}); mend that, then resume") from refusal
