"""A call in progress and the calls around it: the part of a `Scope` that the modules beneath it need."""

from __future__ import annotations

from collections.abc import Iterator

from typing_extensions import Self

from crewledger.flows.store.records import Record


class Frame:
    def __init__(self, parent: Self | None, record: Record | None) -> None:
        self.parent: Self | None = parent
        self.record = record
        self.key = record.key if record else ""
        self.kind = record.kind if record else None
        #: The key of the batch item that this is in, or "" outside a batch. Calls replay in order within one item.
        self.item: str = parent.item if parent and self.kind != "item" else self.key
        #: Whether a stop was raised inside this call, so that what it returns is not its true result.
        self.aborted = False

    def lineage(self) -> Iterator[Self]:
        """This call, and then each call around it."""
        scope: Self | None = self
        while scope:
            yield scope
            scope = scope.parent

    def place(self) -> str:
        """Where this is, in words that hold nothing of a prompt."""
        names = [
            f"{scope.kind} {scope.record.name!r}"
            for scope in self.lineage()
            if scope.record and scope.kind in ("task", "step", "callback", "effect", "agent")
        ]
        return " of ".join(names[:3]) or "the job"
