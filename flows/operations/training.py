"""`train`: run a crew several times with feedback on each answer, and keep what its agents learn as an artifact."""

from __future__ import annotations

from functools import partial
from typing import Any

from crewledger.flows import artifacts, wire
from crewledger.flows.operations.work import Work
from crewledger.flows.replay import calls
from crewledger.flows.seams.task_feedback import trainer
from crewledger.flows.seams.training_files import train_in_memory
from crewledger.receipts.procedure import drive


def train(work: Work) -> dict[str, Any]:
    crew, scope = work.crew(), work.scope
    name, iterations = work.input["artifact_name"], work.input["n_iterations"]
    path = work.artifact_path(name)
    crew.stream = False
    trainer.set(work.entry.feedback)
    learned = wire.coerce(train_in_memory(crew, iterations, work.input.get("inputs") or {}))
    # This fails if the job has been cancelled or taken over, before the word of it has reached this process.
    scope.run.save(scope)
    file = drive(calls.recorded(scope, "callback", "publish artifact", partial(artifacts.publish, path, learned)))
    return {"status": "completed", "artifact_name": name, "n_iterations": iterations, **file, **work.usage()}
