"""Every Flow opens a LanceDB memory, at a cost of a second and 100 MB. In a run it is opened when first used."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from crewai.memory.storage import factory

from crewledger.flows.replay.scope import Scope
from crewledger.flows.seams.patching import instead


def install() -> None:
    instead(factory, "resolve_memory_storage", _resolve)


class _LazyStorage:
    @cached_property
    def _opened(self) -> Any:
        from crewai.memory.storage.lancedb_storage import LanceDBStorage

        return LanceDBStorage()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_opened":
            raise AttributeError(name)
        return getattr(self._opened, name)


def _resolve(_: Scope, original: Callable[[str], Any], spec: str) -> Any:
    storage = original(spec)
    return _LazyStorage() if storage is None and spec == "lancedb" else storage
