"""What a call wrote to Flow state, or to another object that outlives it, so that skipping the call leaves the same."""

from __future__ import annotations

import sys
import sysconfig
import threading
import time
from abc import ABC
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import TYPE_CHECKING, Any, Generic

from crewledger.flows.replay import links, patches
from crewledger.flows.replay.patches import Patch
from crewledger.flows.replay.reach import within_reach
from crewledger.flows.replay.reencoding import Encoded, Reencoder
from crewledger.receipts import UnstorableValue, codec

if TYPE_CHECKING:
    from crewledger.flows.replay.scope import Scope

_WATCHED_DEPTH = 3


@dataclass(frozen=True)
class Snapshot:
    tree: dict[str, codec.Tree]
    #: Knows the object that each part of the tree stands for, and so one that was changed from one that was replaced.
    encoded: Encoded

    def changes_to(self, later: Snapshot) -> Patch:
        patch: Patch = patches.unwatched(list(patches.diff(self.tree, later.tree, [])))
        if self.has_the_shape_of(later, patch):
            return patch
        changed = dict.fromkeys(tuple(op[1] if op[0] in patches.IN_PLACE else op[1][:-1]) for op in patch)
        replaced = dict.fromkeys(self._first_replaced(later, path) for path in changed)
        return [["own", list(path)] for path in replaced if path] + patch

    def has_the_shape_of(self, later: Snapshot, patch: Patch) -> bool:
        """Whether the same objects are in the same places, as after a step that only counts or writes text."""
        only_scalars = all(op[0] == "set" and type(op[2]) not in (list, dict) for op in patch)
        return only_scalars and self.encoded.has_the_objects_of(later.encoded)

    def changed_by(self, op: list[Any]) -> Any:
        """The object that an operation writes into, or the nearest known one around it."""
        tree: codec.Tree = self.tree
        changed = None
        for part in op[1] if op[0] in patches.IN_PLACE else op[1][:-1]:
            tree = (patches.fields(tree) or tree)[part]
            changed = changed if (source := self.encoded.source(tree)) is None else source
        return changed

    def _first_replaced(self, later: Snapshot, path: tuple[Any, ...]) -> tuple[Any, ...]:
        old: codec.Tree = self.tree
        new: codec.Tree = later.tree
        for depth, part in enumerate(path, 1):
            old, new = (patches.fields(old) or old)[part], (patches.fields(new) or new)[part]
            if self.encoded.source(old) is not later.encoded.source(new):
                return path[:depth]
        return ()

    def digest(self, path: list[Any]) -> str:
        return codec.digest(patches.unwatched(self.part(path)))

    def part(self, path: list[Any]) -> codec.Tree:
        tree: codec.Tree = self.tree
        for part in path:
            tree = (patches.fields(tree) or {}).get(part)
        return tree


class Holder:
    """Named values whose changes are recorded."""

    def __init__(self, values: MutableMapping[str, Any], owner: object = None) -> None:
        self.values, self.owner = values, owner
        self.home = type(owner).__module__.partition(".")[0] if owner is not None else None
        self._encoder = Reencoder()
        self.lock = threading.RLock()
        #: The steps in flight, if these are a Flow's values.
        self.steps: set[Scope] = set()
        self.windows: set[_Window] = set()
        #: Patches put back so far that a call which ended earlier must not undo.
        self.restored: list[tuple[int, Patch]] = []

    def snapshot(self) -> Snapshot:
        return self.snapshot_of(dict(self.values))

    def snapshot_of(self, values: dict[str, Any]) -> Snapshot:
        encoded = self._encoder.encode(list(values.values()), self.stand_in)
        return Snapshot(dict(zip(values, encoded.tree, strict=True)), encoded)

    def stand_in(self, value: Any) -> codec.Tree:
        return by_identity(value, self.home, codec.encode)

    def to_record(self, since: Snapshot, patch: Patch) -> dict[str, Any]:
        return {"patch": patch + links.rejoining(self.values, patch)}

    def to_put_back(self, part: dict[str, Any]) -> Patch:
        return list(part["patch"])

    def at(self, path: list[str]) -> Any:
        return reduce(patches.member, path, self.values)

    def touch(self, scope: Scope) -> None:
        """Code in `scope` is about to use the values. Among overlapping steps, changes belong to the last to do so."""
        with self.lock:
            for window in self.windows:
                lineage = set(scope.lineage())
                if window.scope in lineage:
                    window.use()
                elif window.steps.isdisjoint(lineage):
                    window.shut(contested=True)
                elif scope in window.scope.lineage():
                    window.used_around = True


class _Window:
    """The stretches of one call during which changes to one holder are taken to be its own."""

    def __init__(self, scope: Scope, holder: Holder, body: object) -> None:
        self.scope, self.holder = scope, holder
        #: Whether the code around the call has used the state meanwhile, from another coroutine or thread.
        self.used_around = False
        #: What the call runs, for as long as that has not asked for the state.
        self._body = body
        self.parts: list[dict[str, Any]] = []
        self._since: Snapshot | None = None
        with holder.lock:
            self.steps = holder.steps.intersection(scope.lineage())
            self._contested = len(holder.steps) > 1
            holder.windows.add(self)
            if not self._contested:
                self.open()

    def use(self) -> None:
        if self._body and self.used_around:
            self.shut()
        self._body = None
        self.open()

    def open(self) -> None:
        self._since = self._since or self.holder.snapshot()

    def shut(self, *, contested: bool = False) -> None:
        self._contested |= contested
        since, self._since = self._since, None
        if since and (patch := self._own_changes(since)):
            # Another step may write the same field before this is put back, and then it no longer fits.
            expects = [[op[1][:2], since.digest(op[1][:2])] for op in patch] if self._contested else []
            stamp = time.time_ns()
            self.parts.append(self.holder.to_record(since, patch) | {"expects": expects, "stamp": stamp})

    def _own_changes(self, since: Snapshot) -> Patch:
        """The code around a call runs again on replay, so what that wrote meanwhile would be written twice."""
        patch = since.changes_to(now := self.holder.snapshot())
        if not (patch and self._body and self.used_around):
            return patch
        attributes = [value for name, value in dict(self.holder.values).items() if name != "state"]
        if (reach := within_reach([self._body, *attributes], self.holder.owner)) is None:
            return patch
        return [op for op in patch if op[1][0] != "state" or id(now.changed_by(op)) in reach]


class Watch:
    """Notes what one call writes, from now until `writes` is first asked for."""

    def __init__(self, scope: Scope, holders: tuple[Holder, ...], body: object = None) -> None:
        self._windows = [_Window(scope, holder, body) for holder in holders]

    def writes(self) -> list[list[dict[str, Any]]] | None:
        for window in self._windows:
            with window.holder.lock:
                window.shut()
                window.holder.windows.discard(window)
        parts = [window.parts for window in self._windows]
        return parts if any(parts) else None


def restore_writes(holders: tuple[Holder, ...], writes: list[list[dict[str, Any]]] | None) -> None:
    for holder, parts in zip(holders, writes or (), strict=False):
        with holder.lock:
            for part in parts:
                now = holder.snapshot() if part["expects"] else None
                for path, digest in part["expects"]:
                    if now and now.digest(path) != digest:
                        raise UnstorableValue(f"it wrote {'.'.join(map(str, path))}, as did a step that ran beside it")
                patches.apply(patch := holder.to_put_back(part), holder.values)
                # Parallel calls replay in any order, and the one that ended last saw the writes of all.
                later = []
                while holder.restored and holder.restored[-1][0] > part["stamp"]:
                    later.append(holder.restored.pop())
                holder.restored.append((part["stamp"], patch))
                for entry in reversed(later):
                    patches.apply(entry[1], holder.values)
                    holder.restored.append(entry)


def by_identity(
    value: Any, home: str | None, encode: Callable[..., codec.Tree], depth: int = _WATCHED_DEPTH
) -> codec.Tree:
    """An object with no stored form cannot be made again, but changes to the user's own can be made to it again."""
    tree = codec.opaque(value) | {"class": id(value)}
    if depth and is_the_users(type(value), home) and hasattr(value, "__dict__"):
        # Private attributes are where clients keep their connections and tokens.
        public = {name: member for name, member in vars(value).copy().items() if not name.startswith("_")}
        tree["watched"] = encode(public, stand_in=partial(by_identity, home=home, encode=encode, depth=depth - 1))
    return tree


def is_the_users(kind: type, home: str | None) -> bool:
    return all(is_users_module(base.__module__, home) for base in kind.__mro__ if base not in (object, ABC, Generic))


@cache
def is_users_module(module: str, home: str | None) -> bool:
    """Whether a module is in the same package as the user's Flow or crew, or else is not installed at all."""
    file = getattr(sys.modules.get(module), "__file__", None)
    installed = file is None or "-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
    return module.partition(".")[0] in (home, "__main__") or not installed
