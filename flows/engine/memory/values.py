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
import hashlib
import logging
import os
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from datetime import datetime
from types import FunctionType, SimpleNamespace
from typing import Any

from pydantic import BaseModel

from crewledger.flows.engine.memory import credentials, edits, libraries
from crewledger.flows.engine.memory.heap import Heap
from crewledger.flows.engine.memory.kinds import ATTRIBUTES, CACHE, CLASS, FUNCTION, MODEL, SCALARS, shape_of
from crewledger.flows.engine.memory.paths import STATE, Path, Paths, is_open
from crewledger.flows.engine.memory.shapes import CONTAINERS, FIELDS_SET, Container, Shape
from crewledger.flows.engine.memory.transient import is_transient
from crewledger.receipts import UnstorableValue, codec
from crewledger.receipts.codec import FORM, Tree

_CONTAINERS = (dict, set, deque, defaultdict, OrderedDict, Counter)
_MADE_ANEW: dict[type, Callable[[], Any]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    asyncio.Lock: asyncio.Lock,
    **{kind: kind for kind in libraries.REBUILT},
}
_BY_NAME = {codec.class_name(kind): kind for kind in _MADE_ANEW}
#: A float above this is taken for a time, which differs when work is run again.
_TIMESTAMP = 1e9
_SHORT = 8


class Refused(Exception):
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
        except (Refused, RecursionError) as refusal:
            self.forget_from(known)
            raise refusal if isinstance(refusal, Refused) else Refused("nested too deep") from None

    @property
    def count(self) -> int:
        return len(self._numbers)

    def forget_from(self, number: int) -> None:
        while len(self._numbers) > number:
            self._numbers.popitem()

    def _member(self, key: object, value: Any, replaces: Any = None) -> Tree:
        named = credentials.is_credential(key, value, of_a_flow=self._of_a_flow)
        if named and value not in self._secrets.values():
            raise Refused("a credential", remakeable=True)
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
        if (shape is None and kind not in _MADE_ANEW) or kind is object:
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
        if kind in _MADE_ANEW:
            content = libraries.REBUILT[kind].content(value) if kind in libraries.REBUILT else None
            return {FORM: "rebuilt", "class": codec.class_name(kind), "v": self._leaf(content)}
        if type(value).__name__ == "ndarray" and id(value.base) in self._heap.nodes:
            raise Refused("a view of another array")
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
            except Refused:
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
            raise Refused(f"a {type(value).__name__}", remakeable=remakeable) from None
        secrets = [*self._provider_keys, *self._secrets.values()]
        if secrets and any(map(codec.dumps(tree).__contains__, secrets)):
            raise Refused("text with a credential in it", remakeable=True)
        return tree

    def _text(self, text: str) -> Tree:
        for name, secret in self._secrets.items():
            if secret in text:
                parts = list(map(self._text, text.split(secret)))
                return {FORM: "text", "v": parts, "variable": name, "digest": credentials.short_digest(secret)}
        if any(key in text for key in self._provider_keys):
            raise Refused("a provider's key", remakeable=True)
        return text


class Decoder:
    """Raises UnstorableValue. The trees of a record must be decoded in the order in which they were encoded."""

    def __init__(self, find: Callable[[Path], Any]) -> None:
        self._find = find
        self._objects: list[Any] = []

    def decode(self, tree: Tree) -> Any:
        if type(tree) is list:
            items: list[Any] = self._numbered([])
            items += map(self.decode, tree)
            return items
        if type(tree) is not dict:
            return tree
        if FORM not in tree:
            members: dict[str, Any] = self._numbered({})
            members.update({key: self.decode(member) for key, member in tree.items()})
            return members
        decoders: dict[str, Callable[[Tree], Any]] = {
            "ref": self._reference,
            "edited": self._edited,
            "text": self._text,
            "filled": self._filled,
            "object": self._object,
            "rebuilt": self._rebuilt,
        }
        if tree[FORM] == "same":
            return self._objects[tree["v"]]
        if tree[FORM] == "items":
            return tuple(map(self.decode, tree["v"]))
        return decoders.get(tree[FORM], codec.decode)(tree)

    def _numbered(self, value: Any) -> Any:
        self._objects.append(value)
        return value

    def _reference(self, tree: Tree) -> Any:
        copied = Decoder(self._find).decode(tree["v"]) if "v" in tree else None
        try:
            live = self._find(tree["at"])
        except LookupError:
            if copied is None:
                raise UnstorableValue("a value that it used is no longer there") from None
            return copied
        return live if copied is None or digest(live, exact=True) == digest(copied, exact=True) else copied

    def _edited(self, tree: Tree) -> Any:
        value = self._numbered(self._reference({"at": tree["at"]}).copy())
        for verb, where, content in tree["v"]:
            edits.apply(CONTAINERS[type(value)], value, edits.Edit(verb, where, self.decode(content)))
        return value

    def _filled(self, tree: Tree) -> Any:
        value = self._numbered(codec.decode(tree["empty"]))
        if isinstance(value, dict):
            for key, member in tree["v"]:
                value[codec.decode(key)] = self.decode(member)
        elif isinstance(value, set):
            value.update(map(codec.decode, tree["v"]))
        else:
            value.extend(map(self.decode, tree["v"]))
        return value

    def _object(self, tree: Tree) -> Any:
        is_model = "set" in tree
        kind = codec.find_class(tree["class"], BaseModel if is_model else object)
        value = self._numbered(SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind))
        if is_model:
            _prepare_model(value, tree)
        for key, member in tree["v"].items():
            (MODEL if is_model else ATTRIBUTES).put(value, key, self.decode(member))
        return value

    def _rebuilt(self, tree: Tree) -> Any:
        if tree.get("class") == "logger":
            return logging.getLogger(tree["v"])
        if "class" not in tree:
            return self._numbered(codec.decode(tree["v"]))
        value = self._numbered(_MADE_ANEW[kind := _BY_NAME[tree["class"]]]())
        if kind in libraries.REBUILT:
            libraries.REBUILT[kind].put(value, None, codec.decode(tree["v"]))
        return value

    def _text(self, tree: Tree) -> str:
        secret = os.environ.get(tree["variable"], "")
        if credentials.short_digest(secret) != tree["digest"]:
            raise UnstorableValue(f"it used the environment variable {tree['variable']}, which now has another value")
        return secret.join(map(self.decode, tree["v"]))


def _prepare_model(value: BaseModel, tree: Tree) -> None:
    """As `model_construct`, but without `model_post_init`, which has already run on the original."""
    kind = type(value)
    for slot, content in (
        (FIELDS_SET, set(tree["set"])),
        ("__pydantic_extra__", {} if kind.model_config.get("extra") == "allow" else None),
        ("__pydantic_private__", {} if kind.__pydantic_post_init__ else None),
    ):
        object.__setattr__(value, slot, content)
    for name, field in kind.model_fields.items():
        if name not in tree["v"] and field.is_required():
            raise UnstorableValue(f"{kind.__name__} now requires the field {name!r}")
        vars(value)[name] = None if name in tree["v"] else field.get_default(call_default_factory=True)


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
