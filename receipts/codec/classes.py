"""Classes by their stored names, and the attributes of their instances."""

from __future__ import annotations

import dataclasses
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce
from types import BuiltinFunctionType
from typing import Any

from pydantic import BaseModel

from crewledger.receipts.codec.forms import Inexact
from crewledger.receipts.codec.own_classes import PACKAGE, find_own, is_own
from crewledger.receipts.support.errors import UnstorableValue

_HEAP_TYPE = 1 << 9


def class_name(kind: type) -> str:
    return f"{PACKAGE if is_own(kind.__module__) else kind.__module__}:{kind.__qualname__}"


def find_class(name: str, base: type, fits: Callable[[Any], bool] = lambda _: True) -> Any:
    """Find a class by its stored name. One made inside a function is found among the live subclasses of `base`."""
    module, _, qualified = name.partition(":")
    if module == PACKAGE and (own := find_own(qualified, base)):
        return own
    with suppress(ImportError, AttributeError):
        found: Any = reduce(getattr, qualified.split("."), importlib.import_module(module))
        if isinstance(found, type) and issubclass(found, base):
            return found
    for kind in subclasses(base):
        if kind.__qualname__ == qualified and kind.__module__ == module and fits(kind):
            return kind
    raise UnstorableValue(f"the class {name} of a stored value cannot be found; define it at the top of a module")


def subclasses(base: type) -> Iterator[type]:
    """All live descendants of a class, newest first."""
    direct: list[type] = type.__subclasses__(base)
    for kind in reversed(direct):
        yield kind
        yield from subclasses(kind)


def is_written_in_python(kind: type) -> bool:
    """Of this class alone, and not of its bases. A native one may hold state that no attribute shows."""
    return bool(kind.__flags__ & _HEAP_TYPE) and not isinstance(vars(kind).get("__new__"), BuiltinFunctionType)


def importable_name(target: Any) -> str:
    """The name under which another process finds this very class or function."""
    module, qualified = getattr(target, "__module__", None), getattr(target, "__qualname__", "")
    with suppress(KeyError, AttributeError):
        if module and reduce(getattr, qualified.split("."), sys.modules[module]) is target:
            return class_name(target) if isinstance(target, type) else f"{module}:{qualified}"
    raise Inexact(f"made with {qualified or type(target).__name__}, a class or function that cannot be imported")


def find_importable(name: str) -> Any:
    module, _, qualified = name.rpartition(":")
    if module == PACKAGE:
        return find_class(name, object)
    try:
        return reduce(getattr, qualified.split("."), importlib.import_module(module or "builtins"))
    except (ImportError, AttributeError):
        raise UnstorableValue(f"{name}, which a stored value names, cannot be imported") from None


def members(value: Any) -> dict[str, Any]:
    """The stored attributes of a pydantic model or a dataclass."""
    if isinstance(value, BaseModel):
        declared = value.__pydantic_fields__
        fields = {name: item for name, item in vars(value).copy().items() if name in declared}
        return fields | (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
    names = [field.name for field in dataclasses.fields(value)] + undeclared(value)
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def undeclared(value: Any) -> list[str]:
    """The attributes of a dataclass that are not fields, such as those that `__post_init__` sets."""
    known = {field.name for field in dataclasses.fields(value)} | {"__orig_class__"}
    return [name for name in list(getattr(value, "__dict__", ())) if name not in known]


def set_member(value: Any, name: str, member: Any) -> None:
    """Restore one attribute without validation, which already ran on the original and need not be repeatable."""
    if not isinstance(value, BaseModel):
        object.__setattr__(value, name, member)
    elif name in type(value).model_fields:
        vars(value)[name] = member
        value.model_fields_set.add(name)
    elif name in value.__private_attributes__ and value.__pydantic_private__ is not None:
        value.__pydantic_private__[name] = member
    elif value.__pydantic_extra__ is not None:
        value.__pydantic_extra__[name] = member
    else:
        raise UnstorableValue(f"the stored field {name!r} is no longer a field of {type(value).__name__}")
