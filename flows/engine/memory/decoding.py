"""Making again the values that `encoding.py` has stored."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from crewledger.flows.engine.memory import credentials, edits, libraries
from crewledger.flows.engine.memory.digests import digest
from crewledger.flows.engine.memory.encoding import MADE_ANEW
from crewledger.flows.engine.memory.kinds import ATTRIBUTES, MODEL
from crewledger.flows.engine.memory.paths import Path
from crewledger.flows.engine.memory.shapes import CONTAINERS, FIELDS_SET
from crewledger.receipts import UnstorableValue, codec
from crewledger.receipts.codec import FORM, Tree

_BY_NAME = {codec.class_name(kind): kind for kind in MADE_ANEW}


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
        value = self._numbered(MADE_ANEW[kind := _BY_NAME[tree["class"]]]())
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
