"""JSON as the gateway parses it: finite numbers, valid Unicode and bounded nesting."""

from __future__ import annotations

import json
import math
from decimal import Decimal
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

from crewledger.flows.model.errors import InvalidRequest
from crewledger.receipts import codec

# The gateway stops at 128, and an event or a page wraps a value in a few levels of its own.
MAX_DEPTH = 100


def dumps(value: Any) -> str:
    return _encoded(value).decode()


def size(value: Any) -> int:
    return len(_encoded(value))


def _encoded(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


def text(value: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot carry."""
    return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def coerce(value: Any, depth: int = 0) -> Any:
    """The nearest thing to `value` that the gateway accepts. For results, which must never be refused."""
    if value is None or type(value) is bool:
        return value
    if type(value) is int:
        # The gateway refuses a number that no float can hold.
        return value if value.bit_length() < 1024 else str(Decimal(value))
    if type(value) is str:
        return text(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if depth >= MAX_DEPTH:
        return "<nested too deeply>"
    if isinstance(value, dict):
        return {str(coerce(key, depth + 1)): coerce(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [coerce(item, depth + 1) for item in value]
    try:
        return coerce(to_jsonable_python(value, bytes_mode="base64", by_alias=False), depth)
    except (PydanticSerializationError, ValueError):
        return coerce(dict(value), depth) if isinstance(value, BaseModel) else f"<{type(value).__name__}>"


def readable(stored_json: str | None) -> Any:
    """A value that the codec stored, as plain JSON for people. A damaged one must not spoil the page that lists it."""
    try:
        return coerce(codec.plain(json.loads(stored_json or "null")))
    except (ValueError, LookupError, TypeError):
        return "<damaged>"


def require_json(value: Any, name: str, depth: int = 0) -> None:
    """Refuse, by name, what `coerce` would have to change. For requests, which can be corrected."""
    if depth > MAX_DEPTH:
        raise InvalidRequest(f"{name.split('.')[0].split('[')[0]} is nested more than {MAX_DEPTH} deep")
    if isinstance(value, str):
        if text(value) != value:
            raise InvalidRequest(f"{name} holds a lone surrogate, which is not valid Unicode")
    elif isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise InvalidRequest(f"{name} has a key that is not a string")
            require_json(key, f"a key of {name}")
            require_json(item, f"{name}.{key[:40]}", depth + 1)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            require_json(item, f"{name}[{index}]", depth + 1)
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise InvalidRequest(f"{name} is NaN or infinite, which JSON cannot hold")
    elif not (value is None or isinstance(value, int)):
        raise InvalidRequest(f"{name} is a {type(value).__name__}; inputs are JSON values")
