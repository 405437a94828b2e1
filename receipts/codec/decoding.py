"""From a tree back to its value."""

from __future__ import annotations

import dataclasses
import importlib
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import datetime, timedelta
from enum import Enum
from types import SimpleNamespace
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import AnyUrl, BaseModel

from crewledger.receipts.codec import registered
from crewledger.receipts.codec.classes import find_class, find_importable, set_member
from crewledger.receipts.codec.forms import COLLECTIONS, FORM, MAPPINGS, TEXTUAL, Tree
from crewledger.receipts.support.errors import UnstorableValue

_PARSERS: dict[str, Callable[[str], Any]] = {form: parse for form, _, parse in TEXTUAL.values()}
_PARSERS |= {"float": float, "int": lambda digits: int(digits, 16)}
_BUILDERS = {form: kind for kind, form in (COLLECTIONS | MAPPINGS).items()}


def decode(tree: Tree) -> Any:
    if type(tree) is list:
        return [decode(item) for item in tree]
    if type(tree) is not dict:
        return tree
    if FORM not in tree:
        return {key: decode(item) for key, item in tree.items()}
    form, content = tree[FORM], tree["v"]
    if form in _PARSERS:
        return _PARSERS[form](content)
    if form == "opaque":
        raise UnstorableValue(f"a value of type {content} could not be stored")
    if form in ("model", "dataclass", "namedtuple"):
        return _decode_record(tree)
    content = decode(content)
    match form:
        case "datetime":
            moment = datetime.fromisoformat(content)
            return moment.astimezone(ZoneInfo(tree["zone"])) if tree["zone"] else moment
        case "call":
            return content
        case "timedelta":
            return timedelta(*content)
        case "namespace":
            return SimpleNamespace(**content)
        case "deque":
            return deque(content, tree["maxlen"])
        case "defaultdict":
            return defaultdict(tree["of"] and find_importable(tree["of"]), content)
        case "enum":
            return find_class(tree["class"], Enum)(content)
        case "url":
            return find_class(tree["class"], AnyUrl)(content)
        case "registered":
            return registered.rebuild(tree["class"], content)
    if form in _BUILDERS:
        return _BUILDERS[form](dict(content) if form in MAPPINGS.values() else content)
    details = {name: decode(item) for name, item in tree.items() if name not in (FORM, "v")}
    try:
        return _library_of(form).rebuild(form, content, details)
    except (ImportError, TypeError, ValueError, KeyError) as error:
        raise UnstorableValue(f"a stored {form} cannot be rebuilt: {error}") from error


def _library_of(form: str) -> Any:
    library = form.partition(".")[0]
    return importlib.import_module(f"{__package__}.{library if library in ('numpy', 'pandas') else 'standard'}_values")


def _decode_record(tree: Tree) -> Any:
    fields = {name: decode(item) for name, item in tree["v"].items()}
    if tree[FORM] == "namedtuple":
        return find_class(tree["class"], tuple)(**fields)
    if tree[FORM] == "dataclass":
        record = object.__new__(find_class(tree["class"], object, dataclasses.is_dataclass))
    else:
        kind = find_class(tree["class"], BaseModel, lambda model: model.model_fields.keys() <= fields.keys())
        record = kind.model_construct(**{name: fields[name] for name in kind.model_fields if name in fields})
    for name, member in fields.items():
        set_member(record, name, member)
    if isinstance(record, BaseModel):
        record.model_fields_set.difference_update(tree.get("unset", ()))
    return record
