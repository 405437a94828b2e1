"""Which shape an object has."""

from __future__ import annotations

import dataclasses
import threading
from contextvars import ContextVar
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property, lru_cache, partial
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    TracebackType,
    WrapperDescriptorType,
)
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, BaseModel

from crewledger.flows.engine.memory import code_shapes, libraries, shapes
from crewledger.flows.engine.memory.shapes import Shape
from crewledger.flows.engine.memory.transient import is_transient
from crewledger.flows.engine.users_code import is_users_module
from crewledger.receipts import codec

SCALARS: frozenset[type] = frozenset({str, bytes, int, float, bool, type(None)})
_UNCHANGING: tuple[type, ...] = (
    *SCALARS,
    complex,
    range,
    date,
    time,
    timedelta,
    tzinfo,
    Decimal,
    Fraction,
    UUID,
    PurePath,
    Enum,
    AnyUrl,
)
_MACHINERY = (ModuleType, CodeType, FrameType, TracebackType, BaseException)
_FRAMEWORK = ("crewai", "crewai_core", "crewledger")
_ABSTRACT = ("abc", "typing", "collections.abc", "contextlib")
_HEAP_TYPE = 1 << 9
_WRITTEN_IN_C = (WrapperDescriptorType, MethodDescriptorType)

ATTRIBUTES, MODEL, CLASS, FUNCTION = shapes.Attributes(), shapes.Model(), code_shapes.Class(), code_shapes.Function()
TUPLE, _SEALED, _NATIVE = shapes.Tuple(), libraries.Sealed(), libraries.Native()
CACHE = code_shapes.Cache("__wrapped__")
PER_THREAD = code_shapes.PerThread()
_DECORATOR = code_shapes.Wrapper("__wrapped__", "_meth")

#: By base class. A seam adds CrewAI's own classes.
SHAPES: dict[type, Shape] = {
    **shapes.CONTAINERS,
    tuple: TUPLE,
    frozenset: TUPLE,
    shapes.Variable: shapes.VariableShape(),
    code_shapes.Process: code_shapes.ProcessShape(),
    FunctionType: FUNCTION,
    **dict.fromkeys((ContextVar, threading.local), PER_THREAD),
    **dict.fromkeys((MethodType, staticmethod, classmethod), code_shapes.Wrapper("__self__", "__func__")),
    BuiltinFunctionType: code_shapes.Wrapper("__self__"),
    partial: code_shapes.Wrapper("func", "args", "keywords"),
    property: code_shapes.Wrapper("fget", "fset"),
    cached_property: code_shapes.Wrapper("func"),
    type(lru_cache(len)): CACHE,
}


def shape_of(value: Any) -> Shape | None:
    """None for a value that cannot change, or whose changes do not matter."""
    kind: Any = type(value)
    if (shape := shape_of_class(kind)) is None or is_transient(value):
        return None
    if shape is CLASS:
        # CrewAI derives the class of a Flow's state from the user's.
        return shape if any(is_users_module(str(each.__module__)) for each in (value, *value.__bases__)) else None
    if shape is TUPLE and SCALARS.issuperset(map(type, shape.members(value))):
        return None
    return None if shape is _SEALED and libraries.holds_a_client(value) else shape


@lru_cache(maxsize=2048)
def shape_of_class(kind: type) -> Shape | None:
    if issubclass(kind, type):
        return CLASS
    package = str(kind.__module__).partition(".")[0]
    is_numpy_scalar = package == "numpy" and any(base.__name__ == "generic" for base in kind.__mro__)
    if issubclass(kind, _UNCHANGING + _MACHINERY) or is_numpy_scalar:
        return None
    if known := libraries.probe_for(kind) or next(filter(None, map(SHAPES.get, kind.__mro__)), None):
        return known
    is_data = issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind) or kind is SimpleNamespace
    if not codec.NEVER_STORED.isdisjoint(kind.__mro__) or (package in _FRAMEWORK and not is_data):
        return _DECORATOR
    if is_data:
        return MODEL if issubclass(kind, BaseModel) else ATTRIBUTES
    bases = [base for base in kind.__mro__[:-1] if base.__module__ not in _ABSTRACT]
    if not (of_libraries := [base for base in bases if not is_users_module(str(base.__module__))]):
        return ATTRIBUTES
    nearest = of_libraries[0]
    if libraries.is_helper(nearest) or (nearest is kind and libraries.is_client_class(kind)):
        return None
    return _NATIVE if any(map(_is_native, of_libraries)) else _SEALED


def _is_native(kind: type) -> bool:
    return not kind.__flags__ & _HEAP_TYPE or any(type(each) in _WRITTEN_IN_C for each in vars(kind).values())
