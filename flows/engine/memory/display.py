"""A Flow's state as plain JSON, worked out from its journal without importing any of the user's classes."""

from __future__ import annotations

from contextlib import suppress
from functools import reduce
from typing import Any

from crewledger.flows.engine.memory import edits, format1
from crewledger.flows.engine.memory.paths import STATE
from crewledger.flows.engine.memory.shapes import CONTAINERS, FIELDS_SET
from crewledger.flows.store.records import Record
from crewledger.receipts import UnstorableValue, codec
from crewledger.receipts.codec import FORM, Tree


def state_after(flow: Record, steps: list[Record]) -> Any:
    root = {"state": codec.plain(flow.body["opening"])}
    for step in sorted(steps, key=lambda step: step.body.get("group") or step.ended or 0):
        with suppress(UnstorableValue, LookupError, TypeError, AttributeError):
            format1.apply([op for op in step.body.get("patch", ()) if op[1][0] == "state"], root, codec.plain)
            if isinstance(writes := step.body.get("writes"), dict):
                _apply(writes.get("changes", ()), root)
    return _without_cycles(root["state"], set())


def _apply(changes: list[dict[str, Any]], root: dict[str, Any]) -> None:
    reader, planned = _Reader(root), []
    for change in changes:
        made = [edits.Edit(verb, _key(where), reader.read(verb, tree)) for verb, where, tree, _ in change["edits"]]
        if change["at"][:2] == STATE[: len(change["at"])]:
            planned.append((change["at"], reader.find(change["at"]), made))
    for path, target, made in planned:
        for edit in made:
            if edit.verb == "whole":
                reader.find(path[:-1])[_key(path[-1])] = edit.value
            elif edit.verb in ("add", "discard"):
                target[:] = [each for each in target if each not in edit.value] + edit.value * (edit.verb == "add")
            elif edit.where != FIELDS_SET:
                edits.apply(CONTAINERS[type(target)], target, edit)


class _Reader:
    """Numbers the objects that it makes as `Decoder` does."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._objects: list[Any] = []

    def find(self, path: list[Any]) -> Any:
        return reduce(lambda parent, step: parent[_key(step)], path[1:], self._root)

    def read(self, verb: str, tree: Tree) -> Any:
        return codec.plain(tree) if verb in edits.OF_LEAVES else self._plain(tree)

    def _plain(self, tree: Tree) -> Any:
        if type(tree) is list:
            return self._filled([], tree)
        if type(tree) is not dict:
            return tree
        match tree.get(FORM):
            case None:
                return self._filled({}, list(tree.items()))
            case "object":
                return self._filled({}, list(tree["v"].items()))
            case "filled":
                return self._filled(codec.plain(tree["empty"]), tree["v"], leaves=tree["empty"].get(FORM) == "set")
            case "edited":
                self._objects.append(value := self.find(tree["at"]).copy())
                for verb, where, content in tree["v"]:
                    edits.apply(CONTAINERS[type(value)], value, edits.Edit(verb, where, self._plain(content)))
                return value
            case "same":
                return self._objects[tree["v"]]
            case "items":
                return list(map(self._plain, tree["v"]))
            case "text":
                return "[redacted]".join(map(self._plain, tree["v"]))
            case "ref" if tree["at"][:2] == STATE:
                return self.find(tree["at"])
            case "ref":
                return _Reader({})._plain(tree.get("v"))
            case "rebuilt":
                self._objects += [codec.plain(tree["v"])] * (tree.get("class") != "logger")
                return codec.plain(tree["v"])
        return codec.plain(tree)

    def _filled(self, value: Any, content: list[Any], *, leaves: bool = False) -> Any:
        self._objects.append(value)
        if isinstance(value, dict):
            value.update({str(codec.plain(key)): self._plain(member) for key, member in content})
        else:
            value.extend(map(codec.plain if leaves else self._plain, content))
        return value


def _key(step: Any) -> Any:
    return str(codec.plain(step["key"])) if type(step) is dict else step


def _without_cycles(value: Any, around: set[int]) -> Any:
    if type(value) not in (list, dict):
        return value
    if id(value) in around:
        return "<itself>"
    inside = around | {id(value)}
    if type(value) is list:
        return [_without_cycles(item, inside) for item in value]
    return {key: _without_cycles(member, inside) for key, member in value.items()}
