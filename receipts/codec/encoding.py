"""From a value to its tree."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from enum import Enum
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from pydantic import AnyUrl, BaseModel

from crewledger.receipts.codec import registered, standard_values
from crewledger.receipts.codec.classes import class_name, importable_name, members, undeclared
from crewledger.receipts.codec.forms import COLLECTIONS, FORM, MAPPINGS, MAX_DEPTH, NEVER_STORED, TEXTUAL, Inexact, Tree
from crewledger.receipts.codec.text import canonical
from crewledger.receipts.support.errors import UnstorableValue


class _Refusal(Exception):
    def __init__(self, what: str) -> None:
        self.what = what
        self.place: list[str] = []


#: Each way through a web of cycles would be walked, so past this many the whole of it gets one stand-in.
_MOST_CYCLES = 100


class _Tangled(Exception):
    pass


class Encoder:
    def __init__(self, *, finite: bool, stand_in: Callable[[Any], Tree] | None) -> None:
        self.finite = finite
        self.stand_in = stand_in
        self.enclosing: set[int] = set()
        self._cycles = 0

    def tree(self, value: Any) -> Tree:
        kind = type(value)
        if kind is str or value is None or kind is bool:
            return value
        if kind is int:
            # Python refuses to print very long integers in decimal.
            return value if value.bit_length() < 4096 else {FORM: "int", "v": hex(value)}
        if kind is float:
            if math.isfinite(value):
                return value
            return self.refuse(value, "NaN or infinite") if self.finite else {FORM: "float", "v": str(value)}
        if kind is Decimal and self.finite and not value.is_finite():
            return self.refuse(value, "NaN or infinite")
        if kind in TEXTUAL:
            form, write, _ = TEXTUAL[kind]
            return {FORM: form, "v": write(value)}
        if id(value) in self.enclosing:
            self._cycles += 1
            if self._cycles > _MOST_CYCLES and len(self.enclosing) > 1:
                raise _Tangled
            return self.refuse(value, "a container that holds itself")
        if len(self.enclosing) >= MAX_DEPTH:
            return self.refuse(value, f"nested more than {MAX_DEPTH} deep")
        self.enclosing.add(id(value))
        try:
            return self.compound(value, kind)
        except _Tangled:
            if len(self.enclosing) > 2:
                raise
            self._cycles = 0
            return self.refuse(value, "a container that holds itself")
        except Inexact as inexact:
            return self.refuse(value, str(inexact))
        finally:
            self.enclosing.remove(id(value))

    def compound(self, value: Any, kind: type) -> Tree:
        if kind is list:
            return self.items(value)
        if kind is dict and FORM not in value and {str}.issuperset(map(type, value)):
            return self.fields(value)
        if kind in MAPPINGS:
            return {FORM: MAPPINGS[kind], "v": self.pairs(value)}
        if kind is defaultdict:
            factory = value.default_factory and importable_name(value.default_factory).removeprefix("builtins:")
            return {FORM: "defaultdict", "v": self.pairs(value), "of": factory}
        if kind in COLLECTIONS:
            items = self.items(value)
            return {FORM: COLLECTIONS[kind], "v": items if kind is tuple else sorted(items, key=canonical)}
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
        if kind in registered.TYPES:
            return {FORM: "registered", **named, "type": kind.__name__, "v": self.tree(registered.take_apart(value))}
        if issubclass(kind, Enum):
            return {FORM: "enum", **named, "v": self.tree(value.value)}
        if issubclass(kind, AnyUrl):
            return {FORM: "url", **named, "v": str(value)}
        if issubclass(kind, BaseModel):
            tree = {FORM: "model", **named, "v": self.record(value)}
            if unset := value.__pydantic_fields__.keys() - value.model_fields_set:
                tree["unset"] = sorted(unset)
            return tree
        if dataclasses.is_dataclass(kind):
            tree = {FORM: "dataclass", **named, "v": self.record(value)}
            return tree | {"undeclared": names} if (names := undeclared(value)) else tree
        if issubclass(kind, tuple) and hasattr(value, "_asdict"):
            return {FORM: "namedtuple", **named, "v": self.fields(value._asdict())}
        return self.other(value, kind)

    def other(self, value: Any, kind: type) -> Tree:
        library = str(kind.__module__).partition(".")[0]
        # A value of numpy or pandas can only exist once its library is loaded.
        module = import_module(f"{__package__}.{library}_values") if library in ("numpy", "pandas") else standard_values
        form, content, details = module.take_apart(value)
        return {FORM: form, "v": self.tree(content), **self.fields(details)}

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


class _FirstFormat(Encoder):
    """Release 0.1.0 knew fewer types, and the hashes that it stored were made without them."""

    def compound(self, value: Any, kind: type) -> Tree:
        if kind is defaultdict and value.default_factory not in (list, dict, set, int, float, str):
            return opaque(value)
        return super().compound(value, kind)

    def instance(self, value: Any, kind: type) -> Tree:
        return opaque(value) if kind in registered.TYPES else super().instance(value, kind)

    def other(self, value: Any, kind: type) -> Tree:
        return self.tree(float(value)) if issubclass(kind, float) else opaque(value)


class _Payload(Encoder):
    def instance(self, value: Any, kind: type) -> Tree:
        if dataclasses.is_dataclass(kind) and kind not in registered.TYPES and (names := undeclared(value)):
            fields = {name: member for name, member in members(value).items() if name not in names}
            return {FORM: "dataclass", "class": class_name(kind), "v": self.fields(fields)}
        return super().instance(value, kind)


def encode_payload(value: Any, *, finite: bool = False) -> Tree:
    """Only what a payload's hash covers must be storable. Of a dataclass, that is its fields."""
    return _encode(_Payload(finite=finite, stand_in=None), value, "payload")


def encode_as_format_1(value: Any) -> Tree:
    """The tree by whose digest a record or a receipt of format 1 knows `value`."""
    return _FirstFormat(finite=False, stand_in=opaque).tree(value)


def encode(
    value: Any, name: str = "value", *, finite: bool = False, stand_in: Callable[[Any], Tree] | None = None
) -> Tree:
    """Return the tree for `value`. A part with no stored form is refused, or replaced by `stand_in(part)`."""
    return _encode(Encoder(finite=finite, stand_in=stand_in), value, name)


def _encode(encoder: Encoder, value: Any, name: str) -> Tree:
    try:
        return encoder.tree(value)
    except _Refusal as refusal:
        place = name + "".join(reversed(refusal.place[-12:]))
        raise UnstorableValue(f"{place} is {refusal.what}, which cannot be stored") from None


def opaque(value: Any) -> Tree:
    """A stand-in that keeps only the type's name, and refuses to decode."""
    return {FORM: "opaque", "v": f"<{type(value).__name__}>"}
