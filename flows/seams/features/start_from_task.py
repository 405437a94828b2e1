"""Kicking a crew off from a task other than its first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from crewai import Crew

from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import instead

_positions: dict[int, int] = {}


def install() -> None:
    instead(Crew, "_get_execution_start_index", _start_index)


@contextmanager
def starting_at(crew: Crew, position: int) -> Iterator[None]:
    _positions[id(crew)] = position
    try:
        yield
    finally:
        del _positions[id(crew)]


def _start_index(_: Scope, original: Callable[..., int | None], crew: Crew, tasks: list[Any]) -> int | None:
    return _positions[id(crew)] if id(crew) in _positions else original(crew, tasks)
