"""CrewAI starts five event loops for each task to ask its store of input files, which is mostly empty or absent."""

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
    store = file_store._file_store
    # aiocache's store in memory keeps its entries in this dict.
    is_empty = getattr(store, "_cache", None) == {} and getattr(question, "__name__", "").startswith(("aget", "aclear"))
    if store is not None and not is_empty:
        return original(question)
    question.close()
    return None
