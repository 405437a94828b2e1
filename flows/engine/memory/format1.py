"""Putting back what records of format 1 hold. They keep patches, whose operations are:

["set", path, tree]            ["del", path]
["tail", path, index, tree]    a list or a text goes on differently from `index`
["own", path]                  another object took this place, so the one there must not be changed in place
["order", path, keys]          these keys of a dict now come last
["unset", path, names]         the fields of a model that were never given a value
["same", path, other path]     both places hold one object
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from functools import reduce
from typing import Any

from pydantic import BaseModel

from crewledger.flows.engine.memory.kinds import shape_of
from crewledger.flows.engine.memory.watch import Code
from crewledger.flows.engine.scopes.control import needs_review
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.store.records import Record
from crewledger.receipts import UnstorableValue, codec

Patch = list[list[Any]]

#: The parts of a step's record that change its Flow, in the order in which they are put back.
STEP_PARTS = ("parted", "patch", "joined")
_UNSTORED, _CONNECTION = '{"$":"opaque"', '{"$":"opaque","v":"<connection>"}'
_SAYS_IT_IS_CONNECTED = re.compile(r"(?<![a-z])(connected|initiali[sz]ed|ready|loaded|logged_in|authenticated|expir)")


def apply(patch: Patch, root: Any, decode: Callable[[codec.Tree], Any] = codec.decode) -> None:
    for operation, path, *operands in patch:
        try:
            parent = reduce(_member, path[:-1], root)
            if operation == "same":
                _join(parent, path[-1], reduce(_member, operands[0], root))
            else:
                _apply_one(operation, parent, path[-1], [*operands[:-1], *map(decode, operands[-1:])])
        except (UnstorableValue, LookupError, AttributeError, TypeError) as error:
            cause = error if isinstance(error, UnstorableValue) else "it no longer has the recorded shape"
            raise UnstorableValue(f"{'.'.join(map(str, path))} cannot be restored, as {cause}") from error


def at(root: Any, path: list[Any]) -> Any:
    return reduce(_member, path, root)


def restore_writes(scope: Scope, record: Record, code: Code, writes: list[list[dict[str, Any]]]) -> None:
    """`writes` has a list for each Flow around the work, and then for its argument, its object and its tools."""
    flows = [outer.subject for outer in scope.lineage() if outer.kind == "flow"][::-1]
    for index, parts in enumerate(writes):
        for part in parts:
            if "found" in part:
                _restore_fields(scope, code, part["patch"], flows)
            elif part["patch"][0][1][0] == "argument":
                apply(part["patch"], {"argument": next(iter(code.arguments.values()))})
            else:
                owner = code.roots.get("self") if index >= len(flows) and record.kind == "callback" else None
                apply(part["patch"], owner or flows[min(index, len(flows) - 1)])


def _restore_fields(scope: Scope, code: Code, patch: Patch, flows: list[Any]) -> None:
    """Each path starts with a label and a field, such as "Cart.items" or "self.agents[0].role"."""
    lacks_connection = any(_CONNECTION in codec.dumps(op) for op in patch)
    named = _by_label(scope, code, flows)
    for operation, (first, *rest), *operands in patch:
        text, (label, _, field) = codec.dumps(operands), first.rpartition(".")
        if text.count(_UNSTORED) > text.count(_CONNECTION) and (waiver := f"field {first}") not in scope.run.job.waived:
            message = (
                f"skipped work left a value in the field {first} that cannot be stored; "
                "resume the job to go on without it, or fork from before that work"
            )
            scope.abort(needs_review("UnstorableValue", message, waiver=waiver))
        says_connected = (text == "[true]" and field.startswith("_")) or _SAYS_IT_IS_CONNECTED.search(field)
        if _UNSTORED not in text and not (lacks_connection and says_connected):
            steps = [int(step) if step.isdigit() else step for step in re.findall(r"\w+", label)]
            apply([[operation, [*steps, field, *rest], *operands]], named)


def _by_label(scope: Scope, code: Code, flows: list[Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    with scope.run.memory.lock:
        nodes = scope.run.memory.reach(code).changeable
    for variable in (node.value for node in nodes if node.shape.kind == "variable"):
        named |= variable.home if type(variable.home) is dict else {}
    for node in nodes:
        named |= node.shot.members if node.shape.kind == "variable" else {}
    owners = [outer.subject for outer in scope.lineage()][::-1] + list(code.roots.values())
    owners += [getattr(code.function, "__self__", None)]
    return named | {type(owner).__name__: owner for owner in owners} | {"self": code.roots.get("self", [*flows, 0][0])}


def _apply_one(operation: str, parent: Any, name: Any, operands: list[Any]) -> None:
    if operation == "set":
        _assign(parent, name, operands[0])
    elif operation == "del":
        _shape(parent).remove(parent, name)
    elif operation == "own":
        _replace(parent, name, _copy(_member(parent, name)))
    elif operation == "order":
        mapping = _member(parent, name)
        for key in filter(mapping.__contains__, operands[0]):
            mapping[key] = mapping.pop(key)
    elif operation == "unset":
        if isinstance(model := _member(parent, name), BaseModel):
            model.model_fields_set.update(type(model).model_fields)
            model.model_fields_set.difference_update(operands[0])
    elif isinstance(sequence := _member(parent, name), str):
        _assign(parent, name, sequence[: operands[0]] + operands[1])
    else:
        sequence[operands[0] :] = operands[1]


def _shape(value: Any) -> Any:
    return shape_of(value)


def _member(parent: Any, name: Any) -> Any:
    return parent[name] if isinstance(parent, dict | list) else _shape(parent).members(parent)[name]


def _assign(parent: Any, name: Any, value: Any) -> None:
    if isinstance(parent, list):
        parent[name] = value
        return
    _shape(parent).put(parent, name, value)
    if isinstance(parent, BaseModel) and name in type(parent).model_fields:
        parent.model_fields_set.add(name)


def _copy(value: Any) -> Any:
    """A lock or a client among the data is not copied with it."""
    live: dict[int, Any] = {}
    codec.encode(value, stand_in=lambda part: live.update({id(part): part}))
    live.pop(id(value), None)
    return copy.deepcopy(value, live)


def _join(parent: Any, name: Any, other: Any) -> None:
    """Work that ran beside this may have left another object there, and joining must change no value."""
    ours, theirs = (codec.dumps(codec.encode(each, stand_in=codec.opaque)) for each in (_member(parent, name), other))
    if ours == theirs:
        _replace(parent, name, other)


def _replace(parent: Any, name: Any, equal: Any) -> None:
    """Put an equal object in a place. No field counts as set for that."""
    unset = isinstance(parent, BaseModel) and name not in parent.model_fields_set
    _assign(parent, name, equal)
    if unset:
        parent.model_fields_set.discard(name)
