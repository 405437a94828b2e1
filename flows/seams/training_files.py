"""CrewAI trains through pickles in the working directory, which every job shares. In a run they are held in memory."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from crewai import Crew
from crewai.utilities.constants import TRAINING_DATA_FILE
from crewai.utilities.training_handler import CrewTrainingHandler

from crewledger.flows import artifacts
from crewledger.flows.replay.scope import Scope
from crewledger.flows.seams.patching import instead

#: What the artifact of the job's registry entry tells each agent role.
guidance: ContextVar[artifacts.Guidance | None] = ContextVar("crewledger_guidance", default=None)

_RESULT_FILE = "crewledger-training-result.pkl"
_files: ContextVar[dict[str, Any] | None] = ContextVar("crewledger_training_files", default=None)


def install() -> None:
    instead(CrewTrainingHandler, "load", _load)
    instead(CrewTrainingHandler, "save", _save)


def train_in_memory(crew: Crew, iterations: int, inputs: dict[str, Any]) -> artifacts.Guidance:
    files: dict[str, Any] = {TRAINING_DATA_FILE: {}, _RESULT_FILE: {}}
    token = _files.set(files)
    try:
        crew.train(iterations, _RESULT_FILE, inputs)
    finally:
        _files.reset(token)
    return dict(files[_RESULT_FILE])


def _load(_: Scope, original: Callable[..., Any], handler: CrewTrainingHandler) -> Any:
    path, files = Path(handler.file_path), _files.get() or {}
    if path.name in files:
        return files[path.name]
    if (given := guidance.get()) is not None:
        return given
    # CrewAI adds ".pkl" to a `trained_agents_file`, and so would miss an artifact under the name that it was given.
    return artifacts.read(path.with_suffix("")) if path.with_suffix("").is_file() else original(handler)


def _save(_: Scope, original: Callable[..., None], handler: CrewTrainingHandler, data: Any) -> None:
    name, files = Path(handler.file_path).name, _files.get() or {}
    if name in files:
        files[name] = data
    else:
        original(handler, data)
