"""Values as JSON trees that keep their types.

Plain JSON stands for itself. Anything else is an object with the key "$", which names its form, and "v", which holds
its content. Classes are stored by name and never as code.
"""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import importlib
import json
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import reduce
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import AnyUrl, BaseModel

from crewledger.receipts.errors import UnstorableValue
from crewledger.receipts.own_classes import PACKAGE, find_own, is_own

Tree = Any
FORM = "$"
MAX_DEPTH = 200

#: Instances of these classes hold credentials or live resources, and are never stored.
NEVER_STORED: set[type] = set()

_TEXTUAL: dict[type, tuple[str, Callable[[Any], str], Callable[[str], Any]]] = {
    bytes: ("bytes", lambda v: base64.b64encode(v).decode(), base64.b64decode),
    bytearray: ("bytearray", lambda v: base64.b64encode(v).decode(), lambda v: bytearray(base64.b64decode(v))),
    complex: ("complex", str, complex),
    date: ("date", date.isoformat, date.fromisoformat),
    time: ("time", time.isoformat, time.fromisoformat),
    Decimal: ("decimal", str, Decimal),
    Fraction: ("fraction", str, Fraction),
    UUID: ("uuid", str, UUID),
    type(Path()): ("path", str, Path),
    PurePosixPath: ("posixpath", str, PurePosixPath),
}
_COLLECTIONS: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset"}
_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordereddict", Counter: "counter"}
_DEFAULT_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
_PARSERS: dict[str, Callable[[str], Any]] = {form: parse for form, _, parse in _TEXTUAL.values()}
_PARSERS |= {"float": float, "int": lambda digits: int(digits, 16)}
_COMPACT = json.JSONEncoder(separators=(",", ":"))
_BUILDERS = {form: kind for kind, form in (_COLLECTIONS | _MAPPINGS).items()}


class _Refusal(Exception):
    def __init__(self, what: str) -> None:
        self.what = what
        self.place: list[str] = []


class Encoder:
    def __init__(self, *, finite: bool, stand_in: Callable[[Any], Tree] | None) -> None:
        self.finite = finite
        self.stand_in = stand_in
        self.enclosing: set[int] = set()

    def tree(self, value: Any) -> Tree:
        kind = type(value)
        if kind is str or value is None or kind is bool:
            return value
        if kind is int:
            # Python refuses to print very long integers in decimal.
            return value if value.bit_length() < 4096 else {FORM: "int", "v": hex(value)}
        if isinstance(value, float) and not isinstance(value, Enum):
            if math.isfinite(value):
                return float(value)
            return self.refuse(value, "NaN or infinite") if self.finite else {FORM: "float", "v": str(float(value))}
        if kind is Decimal and self.finite and not value.is_finite():
            return self.refuse(value, "NaN or infinite")
        if kind in _TEXTUAL:
            form, write, _ = _TEXTUAL[kind]
            return {FORM: form, "v": write(value)}
        if id(value) in self.enclosing:
            return self.refuse(value, "a container that holds itself")
        if len(self.enclosing) >= MAX_DEPTH:
            return self.refuse(value, f"nested more than {MAX_DEPTH} deep")
        self.enclosing.add(id(value))
        try:
            return self.compound(value, kind)
        finally:
            self.enclosing.remove(id(value))

    def compound(self, value: Any, kind: type) -> Tree:
        if kind is list:
            return self.items(value)
        if kind is dict and FORM not in value and {str}.issuperset(map(type, value)):
            return self.fields(value)
        if kind in _MAPPINGS:
            return {FORM: _MAPPINGS[kind], "v": self.pairs(value)}
        if kind is defaultdict and value.default_factory in _DEFAULT_FACTORIES.values():
            return {FORM: "defaultdict", "v": self.pairs(value), "of": value.default_factory.__name__}
        if kind in _COLLECTIONS:
            items = self.items(value)
            return {FORM: _COLLECTIONS[kind], "v": items if kind is tuple else sorted(items, key=canonical)}
        if kind is deque:
            return {FORM: "deque", "v": self.items(value), "maxlen": value.maxlen}
        if kind is SimpleNamespace:
            return {FORM: "namespace", "v": self.tree(vars(value))}
        if kind is datetime:
            return {FORM: "datetime", "v": value.isoformat(), "zone": getattr(value.tzinfo, "key", None)}
        if kind is timedelta:
            return {FORM: "timedelta", "v": [value.days, value.seconds, value.microseconds]}
        return self.instance(value, kind)

    def instance(self, value: Any, kind: type) -> Tree:
        named = {"class": class_name(kind)}
        if not NEVER_STORED.isdisjoint(kind.__mro__):
            return self.refuse(value, f"a {kind.__name__}")
        if isinstance(value, Enum):
            return {FORM: "enum", **named, "v": self.tree(value.value)}
        if isinstance(value, AnyUrl):
            return {FORM: "url", **named, "v": str(value)}
        if isinstance(value, BaseModel):
            tree = {FORM: "model", **named, "v": self.record(value)}
            if unset := value.__pydantic_fields__.keys() - value.model_fields_set:
                tree["unset"] = sorted(unset)
            return tree
        if dataclasses.is_dataclass(kind):
            return {FORM: "dataclass", **named, "v": self.record(value)}
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return {FORM: "namedtuple", **named, "v": self.fields(value._asdict())}
        return self.refuse(value, f"a {kind.__name__}")

    def record(self, value: Any) -> dict[str, Tree]:
        return self.fields(members(value))

    def items(self, values: Iterable[Any]) -> list[Tree]:
        trees: list[Tree] = []
        try:
            for value in list(values):
                trees.append(value if type(value) is str else self.tree(value))
        except _Refusal as refusal:
            refusal.place.append(f"[{len(trees)}]")
            raise
        return trees

    def pairs(self, mapping: Mapping[Any, Any]) -> list[Tree]:
        return self.items(map(list, mapping.items()))

    def fields(self, members: Mapping[str, Any]) -> dict[str, Tree]:
        trees: dict[str, Tree] = {}
        for name, value in list(members.items()):
            try:
                trees[name] = value if type(value) is str else self.tree(value)
            except _Refusal as refusal:
                refusal.place.append(f".{name}")
                raise
        return trees

    def refuse(self, value: Any, what: str) -> Tree:
        if self.stand_in is None:
            raise _Refusal(what)
        return self.stand_in(value)


def encode(
    value: Any, name: str = "value", *, finite: bool = False, stand_in: Callable[[Any], Tree] | None = None
) -> Tree:
    """Return the tree for `value`. A part with no stored form is refused, or replaced by `stand_in(part)`."""
    try:
        return Encoder(finite=finite, stand_in=stand_in).tree(value)
    except _Refusal as refusal:
        place = name + "".join(reversed(refusal.place[-12:]))
        raise UnstorableValue(f"{place} is {refusal.what}, which cannot be stored") from None


def opaque(value: Any) -> Tree:
    """A stand-in that keeps only the type's name, and refuses to decode."""
    return {FORM: "opaque", "v": f"<{type(value).__name__}>"}


def members(value: Any) -> dict[str, Any]:
    """The stored attributes of a pydantic model or a dataclass."""
    if isinstance(value, BaseModel):
        declared = value.__pydantic_fields__
        fields = {name: item for name, item in vars(value).copy().items() if name in declared}
        return fields | (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if hasattr(value, field.name)}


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
        case "timedelta":
            return timedelta(*content)
        case "namespace":
            return SimpleNamespace(**content)
        case "deque":
            return deque(content, tree["maxlen"])
        case "defaultdict":
            return defaultdict(_DEFAULT_FACTORIES[tree["of"]], content)
        case "enum":
            return find_class(tree["class"], Enum)(content)
        case "url":
            return find_class(tree["class"], AnyUrl)(content)
    return _BUILDERS[form](dict(content) if form in _MAPPINGS.values() else content)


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


def plain(tree: Tree) -> Any:
    """A tree as ordinary JSON for people to read. Imports nothing."""
    if type(tree) is list:
        return [plain(item) for item in tree]
    if type(tree) is not dict:
        return tree
    if FORM not in tree:
        return {key: plain(item) for key, item in tree.items()}
    if _is_mapping(tree):
        return {str(plain(key)): plain(item) for key, item in tree["v"]}
    return plain(tree["v"])


def canonical(tree: Tree) -> str:
    """One text for all equal trees, whatever the order of their keys."""
    return json.dumps(_ordered(tree), sort_keys=True, separators=(",", ":"))


def digest(tree: Tree) -> str:
    return hashlib.sha256(canonical(tree).encode()).hexdigest()


def dumps(tree: Tree) -> str:
    return _COMPACT.encode(tree)


def _is_mapping(tree: dict[str, Tree]) -> bool:
    return tree.get(FORM) in ("defaultdict", *_MAPPINGS.values())


def _ordered(tree: Tree) -> Tree:
    if type(tree) is list:
        return [_ordered(item) for item in tree]
    if type(tree) is not dict:
        return tree
    if _is_mapping(tree):
        pairs = sorted(_ordered(tree["v"]), key=lambda pair: canonical(pair[0]))
        return dict(pairs) if all(type(key) is str and key != FORM for key, _ in pairs) else {FORM: "dict", "v": pairs}
    if tree.get(FORM) in ("model", "dataclass"):
        # A class may move, or be run as __main__, without making its instances other payloads.
        return {FORM: "record", "v": _ordered(tree["v"])}
    return {key: _ordered(item) for key, item in tree.items() if key != "class" or FORM not in tree}
