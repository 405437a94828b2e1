"""CrewAI trains through files in the working directory, which every job shares. In a job they are held in memory."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from crewai import Agent, Crew
from crewai.utilities.constants import TRAINED_AGENTS_DATA_FILE, TRAINING_DATA_FILE
from crewai.utilities.evaluators.task_evaluator import TaskEvaluator
from crewai.utilities.training_handler import CrewTrainingHandler

from crewledger.flows.crew_files import artifacts
from crewledger.flows.engine.calls import recorded
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import instead, require_private
from crewledger.receipts.support.procedure import drive

#: What the artifact of the job's registry entry tells each agent role.
guidance: ContextVar[artifacts.Guidance | None] = ContextVar("crewledger_guidance", default=None)

#: While a crew trains, each agent's answers and their feedback, by its id.
_lessons: ContextVar[dict[str, Any] | None] = ContextVar("crewledger_lessons", default=None)


def install() -> None:
    require_private(Crew, "_train", "_train_iteration")
    Crew._setup_for_training  # noqa: B018
    instead(CrewTrainingHandler, "load", _load)
    instead(CrewTrainingHandler, "save", _save)


def train_in_memory(crew: Crew, iterations: int, inputs: dict[str, Any]) -> artifacts.Guidance:
    """`Crew.train` would drop the feedback on a manager, who gives all the answers of a hierarchical crew."""
    lessons: dict[str, Any] = {}
    token = _lessons.set(lessons)
    try:
        crew._setup_for_training(TRAINING_DATA_FILE)
        for iteration in range(iterations):
            crew._train_iteration = iteration
            crew.kickoff(inputs)
    finally:
        _lessons.reset(token)
    return {
        agent.role: TaskEvaluator(agent).evaluate_training_data(lessons, str(agent.id)).model_dump()
        for agent in (*crew.agents, crew.manager_agent)
        if isinstance(agent, Agent) and lessons.get(str(agent.id))
    }


def _load(scope: Scope, original: Callable[..., Any], handler: CrewTrainingHandler) -> Any:
    path = Path(handler.file_path)
    if path.name == TRAINING_DATA_FILE:
        return original(handler) if (lessons := _lessons.get()) is None else lessons
    if scope.kind != "answer":
        return original(handler)
    own = None
    if path.name != TRAINED_AGENTS_DATA_FILE or path.exists():
        # Releases that train through pickles add ".pkl" to a `trained_agents_file`, and so would miss an artifact.
        named = path.with_suffix("")
        renamed = path.suffix == ".pkl" and named.is_file()
        read = partial(artifacts.read, named) if renamed else partial(original, handler)
        # Journaled, so that training the crew again does not change a prompt that has been sent.
        own = drive(recorded.call(scope, "memo", "artifact", read))
    return {**(own or {}), **(guidance.get() or {})}


def _save(_: Scope, original: Callable[..., None], handler: CrewTrainingHandler, data: Any) -> None:
    if Path(handler.file_path).name == TRAINING_DATA_FILE and (lessons := _lessons.get()) is not None:
        lessons.update(data)
    else:
        original(handler, data)
