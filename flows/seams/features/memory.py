"""CrewAI's default memory is one LanceDB table for all crews. In a job each crew has a table of its own.

It is opened when first used, since every Flow has one and that costs a second and 100 MB. Each run opens it anew,
since an open table does not see what other workers have written.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import portalocker
from crewai import Crew
from crewai.memory.storage import factory
from crewai.memory.unified_memory import Memory

from crewledger.flows.crew_files.crew_storage import folder_of
from crewledger.flows.crew_files.shared_folders import STORAGE, stop_unless_shared
from crewledger.flows.engine.scopes.run import Run
from crewledger.flows.engine.scopes.scope import Scope, current_scope
from crewledger.flows.seams.features.recall import record_result
from crewledger.flows.seams.patching import around, around_overrides, require_private
from crewledger.flows.seams.required.crews import store_adopters
from crewledger.receipts.support.procedure import Procedure

_RECORDED = (
    *("recall", "list_records", "list_scopes", "list_categories", "info", "tree"),
    *("extract_memories", "remember", "remember_many", "update", "forget", "reset", "reset_all"),
)

_opened: WeakKeyDictionary[Run, _Table] = WeakKeyDictionary()


def install() -> None:
    require_private(Crew, "_memory")
    Memory.model_fields["storage"], factory.resolve_memory_storage
    if not hasattr(Memory, "_storage"):
        require_private(Memory, "_storage")
    around(Memory, "model_post_init", _set_up, always=True)
    around_overrides(Memory, ("model_post_init",), _set_up)
    around(Memory, _RECORDED, record_result)
    store_adopters.append(_adopt)


def memories_of(target: Any) -> list[Any]:
    """The memory, or the view of one, of a Flow or of a crew and its agents."""
    held = [target._memory, *(agent.memory for agent in target.agents)] if isinstance(target, Crew) else [target.memory]
    return [memory for memory in held if memory and not isinstance(memory, bool)]


def _adopt(target: Any) -> None:
    """A memory that was made at import, outside any job, has opened the table of all crews."""
    for held in memories_of(target):
        memory = getattr(held, "_memory", held)
        default = isinstance(memory, Memory) and memory.storage == "lancedb"
        stock = default and type(memory._storage).__module__.endswith(".lancedb_storage")
        if stock and factory.resolve_memory_storage("lancedb") is None:
            memory._storage = _OwnStorage(memory._storage)


class _OwnStorage:
    def __init__(self, outside: Any = None, crew_id: str | None = None) -> None:
        #: `_outside` is the storage that is used outside any job.
        self._outside, self._crew_id = outside, crew_id

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_outside", "_crew_id"):
            raise AttributeError(name)
        if not (scope := current_scope.get()):
            self._outside = self._outside or _Table(folder_of(str(self._crew_id)))
            return getattr(self._outside, name)
        if (storage := _opened.get(scope.run)) is None:
            folder = folder_of(scope.run.job.crew_id)
            stop_unless_shared(scope, STORAGE, folder.parent)
            storage = _opened.setdefault(scope.run, _Table(folder))
        return getattr(storage, name)


class _Table:
    """A reset deletes the files of every open table. So it waits for calls in flight, and later ones open anew."""

    def __init__(self, folder: Path) -> None:
        from crewai.memory.storage.lancedb_storage import LanceDBStorage

        self._folder, self._kind = folder, LanceDBStorage
        self._open: tuple[int, Any] = (-1, None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._kind, name):
            raise AttributeError(name)
        return partial(self._call, name)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        # The file has one byte for each reset so far.
        with (self._folder / "memory-resets").open("a+b", buffering=0) as resets:
            portalocker.lock(resets, portalocker.LOCK_EX if name == "reset" else portalocker.LOCK_SH)
            if name == "reset":
                resets.write(b".")
            if (count := resets.seek(0, os.SEEK_END)) != self._open[0]:
                self._open = (count, self._kind(path=self._folder / "memory"))
            return getattr(self._open[1], name)(*args, **kwargs)


def _set_up(scope: Scope | None, original: Callable[..., Any], memory: Memory, /, *args: Any) -> Procedure[Any]:
    """Show a new memory the crew's storage as if the user had passed it, which every release honours."""
    if scope is None or memory.storage != "lancedb":
        return (yield partial(original, memory, *args))
    users = factory.resolve_memory_storage("lancedb")
    vars(memory)["storage"] = _OwnStorage(crew_id=scope.run.job.crew_id) if users is None else users
    try:
        return (yield partial(original, memory, *args))
    finally:
        vars(memory)["storage"] = "lancedb"
