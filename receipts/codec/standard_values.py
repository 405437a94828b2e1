"""Rarer values of the standard library, and subclasses of its basic types."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import timezone
from typing import Any
from zoneinfo import ZoneInfo

from crewledger.receipts.codec.classes import (
    class_name,
    find_class,
    find_importable,
    importable_name,
    is_written_in_python,
)
from crewledger.receipts.codec.forms import NEVER_STORED, Inexact, Parts

#: How to read the content of a subclass without running any method that it overrides.
_CONTENT: dict[Any, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    list: list.copy,
    dict: lambda value: dict(dict.items(value)),
}
_BASES = {base.__name__: base for base in _CONTENT}
#: A class with one of these keeps state outside its content and its `__dict__`.
_SIGNS_OF_HIDDEN_STATE = ("__slots__", "__reduce__", "__reduce_ex__", "__getstate__", "__del__")


def take_apart(value: Any) -> Parts:
    kind = type(value)
    if kind is range:
        return "range", [value.start, value.stop, value.step], {}
    if kind is re.Pattern:
        return "pattern", value.pattern, {"flags": value.flags}
    if kind is timezone:
        return "timezone", list(value.__getinitargs__()), {}
    if kind is ZoneInfo and value.key:
        return "zone", value.key, {}
    if issubclass(kind, type):
        return "class", importable_name(value), {}
    base = next((base for base in _CONTENT if issubclass(kind, base)), None)
    if base and NEVER_STORED.isdisjoint(kind.__mro__) and all(map(_is_plain, set(kind.__mro__) - {base, object})):
        attributes = getattr(value, "__dict__", {})
        details = {"class": class_name(kind), "base": base.__name__, "attributes": attributes}
        return "subclass", _CONTENT[base](value), details
    raise Inexact(f"a {kind.__name__}")


def rebuild(form: str, content: Any, details: dict[str, Any]) -> Any:
    match form:
        case "range":
            return range(*content)
        case "pattern":
            return re.compile(content, details["flags"])
        case "timezone":
            return timezone(*content)
        case "zone":
            return ZoneInfo(content)
        case "class":
            return find_importable(content)
    base = _BASES[details["base"]]
    value = base.__new__(find_class(details["class"], base), content)
    if base in (list, dict):
        base.__init__(value, content)
    if details["attributes"]:
        vars(value).update(details["attributes"])
    return value


def _is_plain(kind: type) -> bool:
    """Whether a class adds nothing but methods and a `__dict__`."""
    return is_written_in_python(kind) and not any(vars(kind).get(name) for name in _SIGNS_OF_HIDDEN_STATE)
