"""Types for which the user has given a stored form."""

from __future__ import annotations

import sys
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from types import SimpleNamespace
from typing import Any, TypeVar

from crewledger.receipts.codec.classes import class_name, find_importable
from crewledger.receipts.codec.forms import COLLECTIONS, MAPPINGS, NEVER_STORED, TEXTUAL, Inexact
from crewledger.receipts.support.errors import UnstorableValue

T = TypeVar("T")

TYPES: dict[type, Callable[[Any], Any]] = {}
_DECODERS: dict[str, Callable[[Any], Any]] = {}
_BUILT_IN = {str, int, float, bool, type(None), list, defaultdict, deque, SimpleNamespace, datetime, timedelta}
_BUILT_IN |= {*TEXTUAL, *COLLECTIONS, *MAPPINGS}
_CONTAINERS = {"numpy": ("ndarray",), "pandas": ("DataFrame", "Series", "Index", "Categorical")}


def register_type(cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T]) -> None:
    """Make instances of `cls` storable. A subclass needs a registration of its own.

    `encode` returns any storable value, and `decode` makes an equal instance from it. Register at import time, so
    that the process which recovers a job has done so too.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type takes a class, not a {type(cls).__name__}")
    for name, function in (("encode", encode), ("decode", decode)):
        if not callable(function):
            raise TypeError(f"{name} for {cls.__name__} must be a function, not a {type(function).__name__}")
    if cls in _BUILT_IN:
        raise ValueError(f"{cls.__name__} has a stored form already, and that cannot be replaced")
    if not NEVER_STORED.isdisjoint(cls.__mro__):
        raise ValueError(f"{cls.__name__} holds credentials or live resources, and is never stored")
    TYPES[cls], _DECODERS[class_name(cls)] = encode, decode


def is_registered(kind: type) -> bool:
    """Whether instances are stored whole, though they can change: registered classes, arrays and tables."""
    return kind in TYPES or any(
        issubclass(kind, getattr(sys.modules.get(library), name, ()))
        for library, names in _CONTAINERS.items()
        for name in names
    )


def take_apart(value: Any) -> Any:
    name = type(value).__name__
    try:
        content = TYPES[type(value)](value)
    except Exception as error:
        raise Inexact(f"a {name} whose registered encode raised {type(error).__name__}: {error}") from error
    if type(content) is type(value):
        raise Inexact(f"a {name} whose registered encode returned a {name} again")
    return content


def rebuild(name: str, content: Any) -> Any:
    if name not in _DECODERS:
        # The module that defines a class often registers it too.
        with suppress(UnstorableValue):
            find_importable(name)
    if name not in _DECODERS:
        raise UnstorableValue(f"{name} was stored through register_type, and this process has not registered it")
    try:
        return _DECODERS[name](content)
    except Exception as error:
        raise UnstorableValue(f"the registered decode of {name} raised {type(error).__name__}: {error}") from error
