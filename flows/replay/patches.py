"""The difference between two encoded values, so that a large state is not stored again after each small change.

A patch is a list of operations, each safe to apply twice:
    ["set", path, tree]            ["del", path]
    ["tail", path, index, tree]    a list or string goes on differently from `index`
    ["own", path]                  another object took this place, so the one there must not be changed in place
    ["order", path, keys]          these keys of a dict now come last, in this order
    ["unset", path, names]         the fields of a model that were never given a value
    ["same", path, other path]     both places hold one object
"""

from __future__ import annotations

import copy
import marshal
from collections.abc import Callable, Iterator, MutableMapping
from functools import reduce
from itertools import compress, count, filterfalse, repeat
from operator import is_not, ne
from typing import Any

from pydantic import BaseModel

from crewledger.receipts import UnstorableValue, codec
from crewledger.receipts.codec import FORM, Tree

Patch = list[list[Any]]
Path = list[str | int]

#: The operations that change the object at their path. The others put another there, or none.
IN_PLACE = ("tail", "order", "unset")
_LONG_TEXT = 200


def diff(old: Tree, new: Tree, path: Path) -> Iterator[list[Any]]:
    """Members that are the very same object in both trees, as most are, cost no call."""
    before, after = fields(old), fields(new)
    if before is not None and after is not None and old.get("class") == new.get("class"):
        yield from (["del", [*path, name]] for name in filterfalse(after.__contains__, before))
        assigned = set()
        for name in compress(after, map(is_not, map(before.get, after, repeat(...)), after.values())):
            value, place = after[name], [*path, name]
            for op in diff(before[name], value, place) if name in before else [["set", place, value]]:
                if op[1] is place and (op[0] == "set" or type(value) is str):
                    assigned.add(name)
                yield op
        if FORM not in new:
            yield from _reordering(old, new, path)
        elif "unset" in old or "unset" in new:
            yield from _unsetting(old, new, assigned, path)
    elif type(old) is type(new) is list and len(new) >= len(old):
        for index in compress(count(), map(is_not, old, new)):
            yield from diff(old[index], new[index], [*path, index])
        if len(new) > len(old):
            yield ["tail", path, len(old), new[len(old) :]]
    elif _same(old, new):
        return
    elif type(old) is type(new) is str and len(old) > _LONG_TEXT and new.startswith(old):
        yield ["tail", path, len(old), new[len(old) :]]
    else:
        yield ["set", path, new]


def apply(patch: Patch, root: MutableMapping[str, Any], decode: Callable[[Tree], Any] = codec.decode) -> None:
    """Change live objects in place, so that code which holds on to one of them sees the change."""
    for operation, path, *operands in patch:
        try:
            parent = reduce(member, path[:-1], root)
            if operation == "same":
                _join(parent, path[-1], reduce(member, operands[0], root))
            else:
                _apply_one(operation, parent, path[-1], [*operands[:-1], *map(decode, operands[-1:])])
        except (UnstorableValue, LookupError, AttributeError, TypeError) as error:
            cause = error if isinstance(error, UnstorableValue) else "it no longer has the recorded shape"
            raise UnstorableValue(f"{'.'.join(map(str, path))} cannot be restored, as {cause}") from error


def fields(tree: Tree) -> dict[str, Tree] | None:
    """The members of an encoded dict, model or dataclass, or those of an object that are watched."""
    if type(tree) is not dict:
        return None
    if tree.get(FORM) == "opaque":
        return tree.get("watched")
    return tree if FORM not in tree else tree["v"] if tree[FORM] in ("model", "dataclass") else None


def unwatched(tree: Tree) -> Tree:
    """A tree as it may be stored: an object with no stored form may hold credentials."""
    if type(tree) is list:
        return [unwatched(item) for item in tree]
    if type(tree) is not dict:
        return tree
    if tree.get(FORM) == "opaque":
        return {FORM: "opaque", "v": tree["v"]}
    return {name: unwatched(item) for name, item in tree.items()}


def _reordering(old: dict[str, Tree], new: dict[str, Tree], path: Path) -> Iterator[list[Any]]:
    """A dict that was sorted has the same members. The values at the root have no order."""
    keys = list(new)
    if path and keys != list(old):
        patched = [*filter(new.__contains__, old), *filterfalse(old.__contains__, new)]
        if keys != patched:
            yield ["order", path, keys[next(compress(count(), map(ne, keys, patched))) :]]


def _unsetting(old: Tree, new: Tree, assigned: set[str], path: Path) -> Iterator[list[Any]]:
    """`exclude_unset` tells a field that was given its default from one that was left out."""
    if set(unset := new.get("unset", [])) != set(old.get("unset", ())) - assigned:
        yield ["unset", path, unset]


def _apply_one(operation: str, parent: Any, name: str | int, operands: list[Any]) -> None:
    if operation == "del":
        if isinstance(parent, MutableMapping):
            parent.pop(name, None)
        elif hasattr(parent, str(name)):
            delattr(parent, str(name))
    elif operation == "set":
        _assign(parent, name, operands[0])
    elif operation == "own":
        _replace(parent, name, _copy(member(parent, name)))
    elif operation == "order":
        mapping = member(parent, name)
        for key in filter(mapping.__contains__, operands[0]):
            mapping[key] = mapping.pop(key)
    elif operation == "unset":
        if isinstance(model := member(parent, name), BaseModel):
            model.model_fields_set.update(type(model).model_fields)
            model.model_fields_set.difference_update(operands[0])
    elif isinstance(sequence := member(parent, name), str):
        _assign(parent, name, sequence[: operands[0]] + operands[1])
    else:
        sequence[operands[0] :] = operands[1]


def _copy(value: Any) -> Any:
    """A lock or a client among the data is not copied with it."""
    live: dict[int, Any] = {}
    codec.encode(value, stand_in=lambda part: live.update({id(part): part}))
    live.pop(id(value), None)
    return copy.deepcopy(value, live)


def member(parent: Any, name: Any) -> Any:
    return parent[name] if isinstance(parent, MutableMapping | list) else getattr(parent, name)


def _assign(parent: Any, name: Any, value: Any) -> None:
    if isinstance(parent, MutableMapping | list):
        parent[name] = value
    else:
        codec.set_member(parent, name, value)


def _join(parent: Any, name: Any, other: Any) -> None:
    """Work that ran beside this may have left another object there, and joining must change no value."""
    if _same(*(codec.encode(each, stand_in=codec.opaque) for each in (member(parent, name), other))):
        _replace(parent, name, other)


def _replace(parent: Any, name: Any, equal: Any) -> None:
    """Put an equal object in a place. No field counts as set for that."""
    unset = isinstance(parent, BaseModel) and name not in parent.model_fields_set
    _assign(parent, name, equal)
    if unset:
        parent.model_fields_set.discard(name)


def _same(old: Tree, new: Tree) -> bool:
    # 0, 0.0 and False are equal, but their bytes are not. Format 2 does not depend on which objects are shared.
    return (
        type(old) is type(new)
        and old == new
        and (type(old) not in (list, dict) or marshal.dumps(old, 2) == marshal.dumps(new, 2))
    )
