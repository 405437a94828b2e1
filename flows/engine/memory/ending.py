"""A piece of work that has just ended, and the list of what it changed that cannot be stored."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from crewledger.flows.engine.memory import process
from crewledger.flows.engine.memory.authors import Authors
from crewledger.flows.engine.memory.code_shapes import PROCESS
from crewledger.flows.engine.memory.digests import digest
from crewledger.flows.engine.memory.edits import ABSENT
from crewledger.flows.engine.memory.heap import Node
from crewledger.flows.engine.memory.paths import Path, Paths, as_step, describe, is_open
from crewledger.flows.engine.memory.watch import Watch
from crewledger.receipts import UnstorableValue


class Ending:
    def __init__(self, watch: Watch) -> None:
        self.watch, self.memory = watch, watch.memory
        #: Each has a `name` and a `why` for people, and mostly the path `at` which replay will lack something.
        self.lost: list[dict[str, Any]] = []

    @cached_property
    def paths(self) -> Paths:
        return Paths(self.memory.heap, self.watch.roots, self.watch.reach.borrowed, self.watch.before)

    @cached_property
    def authors(self) -> Authors:
        return Authors(self.watch)

    def path(self, chain: list[Node]) -> Path | None:
        """None if another process could not find the object again."""
        try:
            return self.paths.path(chain) if all(map(is_open, chain[:-1])) else None
        except UnstorableValue:
            return None

    def lose(self, chain: list[Node], why: str, key: Any = ABSENT, *, content: Any = ABSENT) -> dict[str, Any]:
        """Note a change to the last object of a chain, or to its member `key`. `content` is what was left there."""
        while not (path := self.path(chain)):
            chain, key = chain[:-1], ABSENT
        holder = chain[-1]
        try:
            place = {} if key is ABSENT else {"key": as_step(key)}
        except UnstorableValue:
            place, key = {}, ABSENT
        shown = [holder.value.name] if holder.shape.kind == "variable" else place.values()
        entry = {"at": path, **place, "name": self.describe(chain, [*path, *shown]), "why": why}
        entry |= {"address": process.address_of(holder.identity), "names": self.names(chain, key)}
        entry |= {} if content is ABSENT else {"digest": digest(content)}
        if not any(other.get("at") == path and other.get("key") == entry.get("key") for other in self.lost):
            self.lost.append(entry)
        return entry

    def describe(self, chain: list[Node], path: Path) -> str:
        if chain[-1].value is PROCESS:
            return f"the environment ({path[-1]})"
        start = max((index for index, node in enumerate(chain) if node.shape.kind == "variable"), default=0)
        if start and len(path) > start + 1:
            return describe(path[start + 1 :])
        return describe([type(chain[0].value).__name__ if path[0] in ("tool", "self") else path[0], *path[1:]])

    def names(self, chain: list[Node], key: Any = ABSENT) -> list[str]:
        """The attributes and variables by which code gets at the end of a chain. Empty if it need use none."""
        aliases = list(chain[-1].names) if key is ABSENT else []
        for index, node in reversed(list(enumerate(chain))):
            if node.shape.kind == "variable":
                return [*aliases, node.value.name]
            if node.shape.kind == "attribute" and not node.shape.sealed:
                step = self.paths.step(node, chain[index + 1]) if index + 1 < len(chain) else key
                if type(step) is str:
                    return [] if node.shape.is_read_unseen(step) else [*aliases, step]
        return []
