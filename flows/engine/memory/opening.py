"""The state that a Flow began with, which default factories and `@persist` may give differently in another attempt."""

from __future__ import annotations

from typing import Any

from crewledger.flows.engine.memory.kinds import shape_of
from crewledger.flows.engine.memory.shapes import Shape
from crewledger.receipts import codec
from crewledger.receipts.codec import FORM, Tree


def encode(state: Any) -> Tree:
    return codec.encode(state, stand_in=codec.opaque)


def restore(state: Any, recorded: Tree) -> None:
    """Change only what differs, in place. What could not be stored stays as this attempt has made it."""
    if (shape := shape_of(state)) and codec.dumps(now := encode(state)) != codec.dumps(recorded):
        _restore(state, shape, fields(now) or {}, fields(recorded) or {})


def fields(tree: Tree) -> dict[str, Tree] | None:
    """The members of an encoded dict, model or dataclass."""
    if type(tree) is not dict:
        return None
    return tree if FORM not in tree else tree["v"] if tree[FORM] in ("model", "dataclass") else None


def _restore(value: Any, shape: Shape, now: dict[str, Tree], recorded: dict[str, Tree]) -> None:
    members = shape.members(value)
    if shape.kind == "item":
        for name in now.keys() - recorded.keys():
            shape.remove(value, name)
    for name, tree in recorded.items():
        if name in now and codec.dumps(now[name]) == codec.dumps(tree):
            continue
        ours, theirs = fields(now.get(name)), fields(tree)
        if ours is not None and theirs is not None and now[name].get("class") == tree.get("class"):
            if inner := shape_of(members[name]):
                _restore(members[name], inner, ours, theirs)
        elif '{"$":"opaque"' not in codec.dumps(tree):
            if shape.kind == "item" or name in members:
                shape.put(value, name, codec.decode(tree))
            else:
                codec.set_member(value, name, codec.decode(tree))
