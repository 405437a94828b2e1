"""Encoding the same values again and again, as Flow state is around each step and each effect.

A long container is cut into blocks. Each remembers which objects it held, all the way down, and gives back its
earlier trees while those are still in their places. That check runs no Python code for an object, and `patches.diff`
passes over a tree that is the very same one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime, timedelta
from enum import Enum
from itertools import chain
from operator import is_
from typing import Any

from pydantic import AnyUrl, BaseModel

from crewledger.receipts import codec
from crewledger.receipts.codec import Tree

_LONG_CONTAINER = 48
_OBJECTS_IN_A_BLOCK = 256
_IMMUTABLE = (tuple, frozenset, datetime, timedelta, Enum, AnyUrl)
# These recur, so meeting one again does not show where a block begins.
_SCALARS = frozenset({str, int, float, bool, type(None)})


class _Block:
    def __init__(self) -> None:
        self.items: list[Any] = []
        self.trees: list[Tree] = []
        #: False if it holds something whose changes `is_at` cannot see.
        self.watchable = True
        self._views: list[Collection[Any]] = []
        self._sizes: list[int] = []
        self._contents: list[Any] = []
        self._records: list[Any] = []
        self._classes: list[type] = []
        self._attributes: list[dict[str, Any]] = []

    @property
    def full(self) -> bool:
        return len(self.items) + len(self._contents) >= _OBJECTS_IN_A_BLOCK

    def note(self, value: Any, kind: type) -> None:
        """Before the value is encoded, so that what another thread changes in between is found next time."""
        if kind is list or kind is set:
            self._note_views(value)
        elif kind is dict:
            self._note_views(value.keys(), value.values())
        elif isinstance(value, BaseModel):
            self._note_record(value, kind)
            self._note_views(value.model_fields_set)
            for hidden in (value.__pydantic_extra__, value.__pydantic_private__):
                if hidden is not None:
                    self.note(hidden, type(hidden))
        elif dataclasses.is_dataclass(kind):
            if hasattr(value, "__dict__") and codec.members(value).keys() <= vars(value).keys():
                self._note_record(value, kind)
            else:
                self.watchable = False
        elif not isinstance(value, _IMMUTABLE):
            self.watchable = False

    def seal(self) -> None:
        self.watchable = self.watchable and self.full and bytearray not in map(type, chain(self.items, self._contents))

    def is_at(self, values: list[Any], start: int) -> bool:
        """Whether `values` goes on from `start` with these items, all as they were."""
        items = values[start : start + len(self.items)]
        return (
            len(items) == len(self.items)
            and all(map(is_, items, self.items))
            and list(map(len, self._views)) == self._sizes
            and all(map(is_, chain.from_iterable(self._views), self._contents))
            and all(map(is_, map(type, self._records), self._classes))
            # An assignment that pydantic validates gives the model a new __dict__.
            and all(map(is_, map(vars, self._records), self._attributes))
        )

    def _note_record(self, value: Any, kind: type) -> None:
        self._records.append(value)
        self._classes.append(kind)
        self._attributes.append(attributes := vars(value))
        self.note(attributes, dict)

    def _note_views(self, *views: Collection[Any]) -> None:
        for view in views:
            self._views.append(view)
            self._sizes.append(len(contents := list(view)))
            self._contents += contents


class Reencoder:
    """Gives what `codec.encode` would. The trees share parts with earlier ones, so nobody may change them."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[int, int], _Block] = {}

    def encode(self, value: Any, stand_in: Callable[[Any], Tree] = codec.opaque) -> Tree:
        once = _Encoding(stand_in, self._blocks)
        tree = once.tree(value)
        self._blocks = once.kept
        return tree


class _Encoding(codec.Encoder):
    def __init__(self, stand_in: Callable[[Any], Tree], earlier: dict[tuple[int, int], _Block]) -> None:
        super().__init__(finite=False, stand_in=stand_in)
        #: By the depth and the identity of their first items.
        self.kept: dict[tuple[int, int], _Block] = {}
        self._earlier = earlier
        self._open: _Block | None = None

    def compound(self, value: Any, kind: type) -> Tree:
        if self._open:
            self._open.note(value, kind)
        return super().compound(value, kind)

    def refuse(self, value: Any, what: str) -> Tree:
        if self._open:
            self._open.watchable = False
        return super().refuse(value, what)

    def fields(self, members: Mapping[str, Any]) -> dict[str, Tree]:
        if self._open or len(members) < _LONG_CONTAINER:
            return super().fields(members)
        members = dict(members)
        return dict(zip(members, self.items(members.values()), strict=True))

    def pairs(self, mapping: Mapping[Any, Any]) -> list[Tree]:
        if self._open or len(mapping) < _LONG_CONTAINER:
            return super().pairs(mapping)
        mapping = dict(mapping)
        return list(map(list, zip(self.items(mapping), self.items(mapping.values()), strict=True)))

    def items(self, values: Iterable[Any]) -> list[Tree]:
        values = list(values)
        if self._open or len(values) < _LONG_CONTAINER:
            return super().items(values)
        depth = len(self.enclosing)
        trees: list[Tree] = []
        while (start := len(trees)) < len(values):
            key = depth, id(values[start])
            if not ((block := self._earlier.get(key)) and block.is_at(values, start)):
                block = self._block_from(values, start, depth)
            if block.watchable:
                self.kept[key] = block
            trees += block.trees
        return trees

    def _block_from(self, values: list[Any], start: int, depth: int) -> _Block:
        """It ends early where a known one begins, so that taking an item out of a list leaves the others in step."""
        self._open = block = _Block()
        for value in values[start : start + _OBJECTS_IN_A_BLOCK]:
            scalar = type(value) in _SCALARS
            if not scalar and block.items and (block.full or (depth, id(value)) in self._earlier):
                break
            block.items.append(value)
            block.trees.append(self.tree(value))
        self._open = None
        block.seal()
        return block
