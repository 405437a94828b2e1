"""CrewAI starts five event loops for each task to ask a file store which, without aiocache, does not exist."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any

from crewai.utilities import file_store

from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import instead


def install() -> None:
    file_store._file_store  # noqa: B018
    instead(file_store, "_run_sync", _ask)


def _ask(_: Scope, original: Callable[..., Any], question: Coroutine[Any, Any, Any]) -> Any:
    if file_store._file_store is not None:
        return original(question)
    question.close()
    return None
