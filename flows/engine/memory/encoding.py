"""New values as trees that keep which objects are the same one.

The codec writes the leaves. The forms added here are:
    ref       an object that was there before the work, by its path; "v" may hold a copy to fall back on
    same      the n-th changeable object of this record
    edited    a copy of a list or a dict that was there before, and edits to that
    filled    an empty container and what goes into it
    object    a class and its attributes
    items     a tuple
    rebuilt   a buffer, a lock or the like, and its content
    text      text with the value of an environment variable in it
"""

from __future__ import annotations

import asyncio
import copy
import logging
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from typing import Any

from crewledger.flows.engine.memory import credentials, edits, libraries
from crewledger.flows.engine.memory.heap import Heap
from crewledger.flows.engine.memory.kinds import ATTRIBUTES, MODEL, SCALARS, shape_of
from crewledger.flows.engine.memory.paths import STATE, Paths, is_open
from crewledger.flows.engine.memory.shapes import FIELDS_SET, Container, Shape
from crewledger.flows.engine.memory.transient import is_transient
from crewledger.receipts import UnstorableValue, codec
from crewledger.receipts.codec import FORM, Tree

_CONTAINERS = (dict, set, deque, defaultdict, OrderedDict, Counter)
MADE_ANEW: dict[type, Callable[[], Any]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    asyncio.Lock: asyncio.Lock,
    **{kind: kind for kind in libraries.REBUILT},
}
_SHORT = 8


class NoStoredForm(Exception):
    """A value has no stored form. `remakeable` if it is a client or a credential, which code can get for itself."""

    def __init__(self, what: str, *, remakeable: bool = False) -> None:
        self.what, self.remakeable = what, remakeable


class Encoder:
    """For all the values of one record."""

    def __init__(
        self,
        heap: Heap,
        paths: Paths,
        began: int,
        changed: Collection[Any],
        keys: Collection[str],
        secrets: dict[str, str],
    ) -> None:
        self._heap, self._paths, self._began, self._changed = heap, paths, began, changed
        self._provider_keys, self._secrets = list(keys), secrets
        #: Each with its object, so that no other gets its identity meanwhile.
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._of_a_flow = False
        #: Whether any tree so far refers to an object outside itself.
        self.shares = False

    def encode(self, value: Any, *, key: object = None, replaces: Any = None, of_a_flow: bool = False) -> Tree:
        self._of_a_flow, known = of_a_flow, len(self._numbers)
        try:
            return self._member(key, value, replaces)
        except (NoStoredForm, RecursionError) as refusal:
            self.forget_from(known)
            raise refusal if isinstance(refusal, NoStoredForm) else NoStoredForm("nested too deep") from None

    @property
    def count(self) -> int:
        return len(self._numbers)

    def forget_from(self, number: int) -> None:
        while len(self._numbers) > number:
            self._numbers.popitem()

    def _member(self, key: object, value: Any, replaces: Any = None) -> Tree:
        named = credentials.is_credential(key, value, of_a_flow=self._of_a_flow)
        if named and value not in self._secrets.values():
            raise NoStoredForm("a credential", remakeable=True)
        return self._tree(value, replaces)

    def _tree(self, value: Any, replaces: Any = None) -> Tree:
        kind = type(value)
        if kind in SCALARS:
            return self._text(value) if kind is str else codec.encode(value)
        if id(value) in self._numbers:
            self.shares = True
            return {FORM: "same", "v": self._numbers[id(value)][0]}
        if reference := self._reference(value):
            self.shares = True
            return reference
        if kind is tuple:
            return {FORM: "items", "v": list(map(self._tree, value))}
        if kind is logging.Logger:
            return {FORM: "rebuilt", "class": "logger", "v": value.name}
        shape = shape_of(value)
        if (shape is None and kind not in MADE_ANEW) or kind is object:
            return self._leaf(value)
        self._numbers[id(value)] = len(self._numbers), value
        if kind in (list, dict) and (edited := self._edited(value, replaces)):
            return edited
        if kind is list:
            return list(map(self._tree, value.copy()))
        if kind is dict and FORM not in value and {str}.issuperset(map(type, value)):
            return {key: self._member(key, member) for key, member in value.copy().items()}
        if kind in _CONTAINERS and isinstance(shape, Container):
            return self._filled(value, shape)
        if shape is ATTRIBUTES or shape is MODEL:
            return self._object(value, shape)
        if kind in MADE_ANEW:
            content = libraries.REBUILT[kind].content(value) if kind in libraries.REBUILT else None
            return {FORM: "rebuilt", "class": codec.class_name(kind), "v": self._leaf(content)}
        if type(value).__name__ == "ndarray" and id(value.base) in self._heap.nodes:
            raise NoStoredForm("a view of another array")
        return {FORM: "rebuilt", "v": self._leaf(value)}

    def _reference(self, value: Any) -> Tree:
        node = self._heap.nodes.get(id(value))
        if not node or node.born > self._began or not (chain := self._paths.chain(node)):
            return None
        if not all(map(is_open, chain[:-1])):
            return None
        try:
            path = self._paths.path(chain)
        except UnstorableValue:
            return None
        tree = {FORM: "ref", "at": path}
        # What lies outside the state may be missing in another process, or may have been read from a newer file.
        if path[:2] != STATE and self._is_unchanged_data(node):
            try:
                tree["v"] = Encoder(Heap(), self._paths, 0, (), self._provider_keys, self._secrets).encode(value)
            except NoStoredForm:
                return tree
        return tree

    def _edited(self, value: Any, replaced: Any) -> Tree:
        """After `rows = [*rows, row]`, only the new row is stored."""
        node = self._heap.nodes.get(id(replaced)) if type(replaced) is type(value) and len(value) > _SHORT else None
        if not (node and (source := self._reference(replaced)) and source["at"][:2] == STATE):
            return None
        found = edits.diff(node.shape, replaced, self._paths.shot(node).members, value.copy())
        if len(found) > len(value) / 2 or (type(value) is dict and any(type(edit.where) is not str for edit in found)):
            return None
        made = [[edit.verb, edit.where, self._member(edit.where, edit.value)] for edit in found]
        return {FORM: "edited", "at": source["at"], "v": made}

    def _is_unchanged_data(self, node: Any) -> bool:
        seen, waiting = set(), [node]
        while waiting:
            if (node := waiting.pop()) in self._changed:
                return False
            waiting += [child for child in node.shot.children if child not in seen]
            seen.update(node.shot.children)
        return True

    def _filled(self, value: Any, shape: Container) -> Tree:
        members, empty = shape.members(value), copy.copy(value)
        empty.clear()
        if shape.kind == "item":
            content = [[self._leaf(key), self._member(key, member)] for key, member in members.items()]
        else:
            content = list(map(self._leaf if shape.kind == "set" else self._tree, members))
        return {FORM: "filled", "empty": self._leaf(empty), "v": content}

    def _object(self, value: Any, shape: Shape) -> Tree:
        members = {key: member for key, member in shape.members(value).items() if key != FIELDS_SET}
        tree = {FORM: "object", "class": codec.class_name(type(value))}
        if shape is MODEL:
            tree["set"] = sorted(value.__pydantic_fields_set__)  # type: ignore[assignment]
        kept = {key: member for key, member in members.items() if shape.watches(value, key)}
        return tree | {"v": {key: self._member(key, member) for key, member in kept.items()}}

    def _leaf(self, value: Any) -> Tree:
        try:
            tree = codec.encode(value)
        except UnstorableValue:
            remakeable = is_transient(value) or libraries.is_helper(type(value)) or libraries.is_idle_connection(value)
            remakeable |= getattr(shape_of(value), "remakeable", False)
            raise NoStoredForm(f"a {type(value).__name__}", remakeable=remakeable) from None
        secrets = [*self._provider_keys, *self._secrets.values()]
        if secrets and any(map(codec.dumps(tree).__contains__, secrets)):
            raise NoStoredForm("text with a credential in it", remakeable=True)
        return tree

    def _text(self, text: str) -> Tree:
        for name, secret in self._secrets.items():
            if secret in text:
                parts = list(map(self._text, text.split(secret)))
                return {FORM: "text", "v": parts, "variable": name, "digest": credentials.short_digest(secret)}
        if any(key in text for key in self._provider_keys):
            raise NoStoredForm("a provider's key", remakeable=True)
        return text
