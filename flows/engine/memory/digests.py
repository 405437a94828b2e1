"""Telling whether work that was run again has made the same value, though that cannot be stored."""

from __future__ import annotations

import hashlib
from datetime import datetime
from types import FunctionType
from typing import Any

from crewledger.flows.engine.memory import libraries
from crewledger.flows.engine.memory.kinds import CACHE, CLASS, FUNCTION, SCALARS, shape_of
from crewledger.flows.engine.memory.shapes import FIELDS_SET, Shape
from crewledger.receipts import codec

#: A float above this is taken for a time, which differs when work is run again.
_TIMESTAMP = 1e9


def digest(value: Any, *, exact: bool = False) -> str:
    """Of all that can be seen of a value. Unless `exact`, times are left out."""
    seen: dict[int, int] = {}
    kept: list[Any] = []
    hashed, waiting = hashlib.sha256(), [value]
    while waiting:
        part = waiting.pop()
        shape = shape_of(part)
        if shape is None:
            is_time = type(part) is datetime or (type(part) is float and part > _TIMESTAMP)
            words = "" if is_time and not exact else codec.canonical(codec.encode(part, stand_in=_type_name))
        elif id(part) in seen:
            words = str(seen[id(part)])
        else:
            seen[id(part)], words = len(seen), type(part).__name__
            kept.append(part)
            words += _visit(part, shape, waiting)
        hashed.update(words.encode(errors="replace"))
    return hashed.hexdigest()[: 20 if exact else 7]


def _visit(part: Any, shape: Shape, waiting: list[Any]) -> str:
    try:
        members = shape.members(part)
    except Exception:
        return ""
    if shape in (CLASS, FUNCTION, CACHE):
        cells = part.__closure__ if type(part) is FunctionType else None
        waiting += [each for cell in cells or () for each in _scalars_in(cell)]
        return str(getattr(part, "__qualname__", ""))
    if shape.kind == "whole":
        waiting += members[1:]
        return repr(libraries.summary_of(members))
    if isinstance(part, set | frozenset):
        return str(sorted(digest(member) for member in members))
    if type(members) is dict:
        watched = [(key, member) for key, member in members.items() if key != FIELDS_SET and shape.watches(part, key)]
        members = [each for pair in watched for each in pair]
    waiting += members
    return str(len(members))


def _scalars_in(cell: Any) -> list[Any]:
    try:
        return [cell.cell_contents] if type(cell.cell_contents) in SCALARS else []
    except ValueError:
        return []


def _type_name(value: Any) -> str:
    return type(value).__name__
