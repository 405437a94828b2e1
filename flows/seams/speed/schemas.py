"""Pydantic works out the same things about a class again and again. Where they cannot differ, it does so once."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

from pydantic import BaseModel
from pydantic._internal import _generate_schema

from crewledger.flows.engine.scopes.scope import current_scope
from crewledger.flows.seams.patching import replace

_PLAIN = (str, int, float, bool, type(None))
_PLAIN_FIELD = frozenset({"annotation", "default", "description", "title"})
_CUSTOM_SCHEMA = frozenset({"model_json_schema", "__get_pydantic_json_schema__", "__get_pydantic_core_schema__"})


def install() -> None:
    generate = vars(BaseModel)["model_json_schema"].__func__

    @wraps(generate)
    def model_json_schema(model: Any, /, *args: Any, **options: Any) -> Any:
        # CrewAI asks for that of each tool's arguments three times in each task.
        if current_scope.get() and not args and options.keys() <= {"ref_template"} and _is_plain(model):
            built_from = model.__pydantic_validator__, model.__name__, model.__doc__
            return copy.deepcopy(_schema(generate, model, *built_from, **options))
        return generate(model, *args, **options)

    replace(BaseModel, "model_json_schema", classmethod(model_json_schema))

    # To find the signature of `list` or `dict`, Python copies `sys.modules`. In a worker that touches, and so copies,
    # 9 MB of the pages that it shares with the others, as soon as the registry defines a tool or a model.
    takes_data = _generate_schema.takes_validated_data_argument  # type: ignore[attr-defined]
    known = {id(factory): takes_data(factory) for factory in (list, dict, set)}
    replace(
        _generate_schema,
        "takes_validated_data_argument",
        lambda factory: known[id(factory)] if id(factory) in known else takes_data(factory),
    )


def _is_plain(model: Any) -> bool:
    """Whether none of the user's code has a say in the schema, so that it is the same until the class is rebuilt."""
    return (
        model.__pydantic_complete__
        and not model.model_config
        and all(_CUSTOM_SCHEMA.isdisjoint(vars(base)) for base in model.__mro__ if base is not BaseModel)
        and all(
            field.annotation in _PLAIN and not field.metadata and field._attributes_set.keys() <= _PLAIN_FIELD
            for field in model.__pydantic_fields__.values()
        )
    )


@lru_cache(maxsize=256)
def _schema(generate: Callable[..., Any], model: type, *_built_from: object, **options: Any) -> Any:
    return generate(model, **options)
