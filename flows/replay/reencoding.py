"""Encoding the same values again and again, as Flow state is around each step and each effect.

A long container is cut into blocks. Each remembers which objects it held, all the way down, and gives back its
earlier trees while those are still in their places. That check runs no Python code for an object, and `patches.diff`
passes over a tree that is the very same one.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime, timedelta
from enum import Enum
from functools import cached_property, partial, reduce
from itertools import chain, repeat
from operator import ior, is_
from typing import Any

from pydantic import AnyUrl, BaseModel

from crewledger.receipts import codec
from crewledger.receipts.codec import Tree

_LONG_CONTAINER = 48
_OBJECTS_IN_A_BLOCK = 256
_IMMUTABLE = (frozenset, datetime, timedelta, Enum, AnyUrl)
# These recur, so meeting one again does not show where a block begins.
_SCALARS = frozenset({str, int, float, bool, type(None)})
_CONTAINERS = frozenset({list, tuple, set, frozenset, deque, dict, defaultdict, OrderedDict, Counter})


class _Block:
    def __init__(self) -> None:
        self.items: list[Any] = []
        self.trees: list[Tree] = []
        #: The objects that those and their parts were made from, by the identities of the trees.
        self.sources: dict[int, Any] = {}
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

    def note(self, value: Any, kind: type) -> Any:
        """Return what to encode: the copy that was noted, since a thread may change the value and change it back."""
        if kind is list or kind is set:
            self._note_view(value, noted := value.copy())
            return noted
        if kind is dict:
            noted = value.copy()
            self._note_view(value.keys(), noted)
            self._note_view(value.values(), noted.values())
            return noted
        if isinstance(value, tuple):
            self.watchable &= bytearray not in map(type, value)
        elif not (isinstance(value, (BaseModel, *_IMMUTABLE)) or dataclasses.is_dataclass(kind)):
            self.watchable = False
        return value

    def note_record(self, value: Any, members: dict[str, Any]) -> None:
        """`members` is what is encoded, so each must be found where `is_at` will look."""
        if not hasattr(value, "__dict__"):
            self.watchable = False
            return
        self._records.append(value)
        self._classes.append(type(value))
        self._attributes.append(attributes := vars(value))
        noted = self.note(attributes, dict)
        if isinstance(value, BaseModel):
            self.note(value.model_fields_set, set)
            for hidden in (value.__pydantic_extra__, value.__pydantic_private__):
                if hidden is not None:
                    noted |= self.note(hidden, type(hidden))
        self.watchable &= all(map(is_, map(noted.get, members, repeat(...)), members.values()))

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

    def _note_view(self, view: Collection[Any], contents: Collection[Any]) -> None:
        self._views.append(view)
        self._sizes.append(len(contents))
        self._contents += contents


class Encoded:
    """A tree, and the objects that the parts below its root were made from."""

    def __init__(self, tree: Tree, sources: list[dict[int, Any]]) -> None:
        self.tree = tree
        #: By the identities of the parts: first those outside any block, then those of each block.
        self._sources = sources

    def source(self, part: Tree) -> Any:
        """None for a scalar."""
        if type(part) not in (list, dict):
            return None
        return (self._sources[0] if id(part) in self._sources[0] else self._all_sources).get(id(part))

    def has_the_objects_of(self, other: Encoded) -> bool:
        """Whether both were made from the very same objects, met in the same order."""
        return len(self._sources) == len(other._sources) and all(
            ours is theirs or (len(ours) == len(theirs) and all(map(is_, ours.values(), theirs.values())))
            for ours, theirs in zip(self._sources, other._sources, strict=True)
        )

    @cached_property
    def _all_sources(self) -> dict[int, Any]:
        return reduce(ior, self._sources, {})


@dataclasses.dataclass
class Allowance:
    """How many more values may be looked at. Encoding raises OverflowError beyond that."""

    left: float = 0


class Reencoder:
    """Gives what `codec.encode` would. The trees share parts with earlier ones, so nobody may change them."""

    def __init__(self, allowance: Allowance | None = None) -> None:
        self._encoding = partial(_BoundedEncoding, allowance) if allowance else _Encoding
        self._blocks: dict[tuple[int, int], _Block] = {}

    def encode(self, value: Any, stand_in: Callable[[Any], Tree] = codec.opaque) -> Encoded:
        once = self._encoding(stand_in, self._blocks)
        tree = once.tree(value)
        self._blocks = once.kept
        once.sources.pop(id(tree), None)
        return Encoded(tree, [once.sources, *once.sources_of_blocks])


class _Encoding(codec.Encoder):
    def __init__(self, stand_in: Callable[[Any], Tree], earlier: dict[tuple[int, int], _Block]) -> None:
        super().__init__(finite=False, stand_in=stand_in)
        #: By the depth and the identity of their first items.
        self.kept: dict[tuple[int, int], _Block] = {}
        self.sources: dict[int, Any] = {}
        self.sources_of_blocks: list[dict[int, Any]] = []
        self._earlier = earlier
        self._open: _Block | None = None

    def compound(self, value: Any, kind: type) -> Tree:
        block = self._open
        tree = super().compound(block.note(value, kind) if block else value, kind)
        (block or self).sources[id(tree)] = value
        return tree

    def record(self, value: Any) -> dict[str, Tree]:
        members = codec.members(value)
        if self._open:
            self._open.note_record(value, members)
        return self.fields(members)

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
            self.sources_of_blocks.append(block.sources)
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


class _BoundedEncoding(_Encoding):
    def __init__(self, allowance: Allowance, *args: Any) -> None:
        super().__init__(*args)
        self._allowance = allowance

    def tree(self, value: Any) -> Tree:
        if (kind := type(value)) not in _SCALARS:
            size = len(value) if kind in _CONTAINERS else len(value) / 100 if kind in (bytes, bytearray) else 0
            self._allowance.left -= 1 + size
            if self._allowance.left < 0:
                raise OverflowError("too many values to encode")
        return super().tree(value)
