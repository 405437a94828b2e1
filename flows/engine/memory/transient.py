"""Values that the user has declared not worth keeping, such as caches and counters."""

from __future__ import annotations

import traceback
import weakref
from functools import lru_cache
from itertools import islice
from typing import Any, TypeVar

from crewledger.flows.engine.scopes.scope import current_scope

T = TypeVar("T")

#: By identity. Each entry keeps its value alive or leaves with it, so that no other value gets the same id.
_values: dict[int, Any] = {}
_classes: weakref.WeakSet[type] = weakref.WeakSet()
_NAMES = "__crewledger_transient__"


def transient(target: T, /, *names: str) -> T:
    """Declare that changes to an object, or to any object of a class, need not survive a crash.

    With `names`, that holds only for those attributes of a class, or those variables of a module.
    """
    if names:
        setattr(target, _NAMES, frozenset(names) | getattr(target, _NAMES, frozenset()))
    elif isinstance(target, type):
        _classes.add(target)
    elif isinstance(target, str | bytes | int | float | None):
        raise TypeError(f"a {type(target).__name__} cannot change; name its owner, as in transient(MyTool, 'calls')")
    else:
        _remember(target)
    transient_fields.cache_clear()
    return target


def is_transient(value: Any) -> bool:
    return id(value) in _values or (bool(_classes) and any(kind in _classes for kind in type(value).__mro__))


def transient_variables(namespace: dict[str, Any]) -> frozenset[str]:
    return frozenset(namespace.get(_NAMES, ()))


@lru_cache(maxsize=1024)
def transient_fields(kind: type) -> frozenset[str]:
    """Pydantic copies a field's default, so the field counts as transient if its default does."""
    names = {name for base in kind.__mro__ for name in vars(base).get(_NAMES, ())}
    fields = {**vars(kind).get("__pydantic_fields__", {}), **vars(kind).get("__private_attributes__", {})}
    for name, field in fields.items():
        if is_transient(field.default) or any(mark is transient for mark in getattr(field, "metadata", ())):
            names.add(name)
    return frozenset(names)


def _remember(value: Any) -> None:
    identity = id(value)
    try:
        _values[identity] = weakref.ref(value, lambda _: _values.pop(identity, None))
    except TypeError:
        _values[identity] = value
        # A module that a job imports outlives that job, and so do the values that it declares.
        if (scope := current_scope.get()) and not _is_importing():
            weakref.finalize(scope.run, _values.pop, identity, None)


def _is_importing() -> bool:
    return any(frame.f_code.co_name == "<module>" for frame, _ in islice(traceback.walk_stack(None), 3))
