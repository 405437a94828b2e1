"""Streams and `kickoff_for_each` are CrewAI's own code, which kicks off again. On a stand-in, that kickoff is ours."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any


class StandIn:
    """Reads and writes the attributes of a crew or a Flow, and has `methods` in place of its own."""

    _target: Any

    def __init__(self, target: Any, **methods: Callable[..., Any]) -> None:
        vars(self).update(methods, _target=target)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        return MethodType(found.__func__, self) if inspect.ismethod(found) and found.__self__ is self._target else found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)


def call_stock(name: str, stand_in: StandIn, *args: Any) -> Any:
    """Call CrewAI's own method. A subclass's `kickoff` runs inside the job."""
    stock = next(kind for kind in type(stand_in._target).__mro__ if kind.__module__.startswith("crewai."))
    return getattr(stock, name)(stand_in, *args)
