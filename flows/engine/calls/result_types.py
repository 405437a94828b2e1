"""An effect's return annotation: the schema that a person's result is checked against, and the type that it gets."""

from __future__ import annotations

import inspect
import json
import typing
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from crewledger.receipts import Receipt, WrongResult


def schema_of(function: Any) -> str | None:
    """None if the function has no return annotation, or one that says nothing about JSON."""
    return described[1] if (described := _described(function)) else None


def result_of(receipt: Receipt, function: Any) -> Any:
    """A receipt's result. One that a person gave becomes the type that the function returns."""
    if not (receipt.resolved_by and receipt.result_schema and (described := _described(function))):
        return receipt.result
    adapter = described[0]
    try:
        return adapter.validate_python(receipt.result, strict=True)
    except ValidationError:
        pass
    try:
        return adapter.validate_json(to_json(receipt.result))
    except (ValueError, TypeError):
        message = f"the result that {receipt.resolved_by} gave does not fit what {receipt.name!r} returns"
        raise WrongResult(f"{message}; correct the resolution of receipt {receipt.receipt_id}") from None


def _described(function: Any) -> tuple[TypeAdapter[Any], str] | None:
    # An annotation is the user's code, which may raise anything or name what only a type checker can see.
    try:
        function = inspect.unwrap(getattr(function, "__func__", function))
        annotation = function.__annotations__["return"]
        if not isinstance(annotation, type):
            annotated = SimpleNamespace(__annotations__={"return": annotation})
            annotation = typing.get_type_hints(annotated, function.__globals__, include_extras=True)["return"]
        return _describe(annotation)
    except Exception:
        return None


@lru_cache(maxsize=1024)
def _describe(annotation: Any) -> tuple[TypeAdapter[Any], str] | None:
    try:
        adapter = TypeAdapter(annotation)
        schema = adapter.json_schema()
    except Exception:
        return None
    return (adapter, json.dumps(schema, separators=(",", ":"), allow_nan=False)) if schema else None
