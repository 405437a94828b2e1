"""The work of a run that a crash, or leaving memory, would cut short."""

from __future__ import annotations

import threading
from types import CodeType

from crewledger.flows.engine.scopes.frame import Frame
from crewledger.flows.store.records import Record


class OpenWork:
    def __init__(self) -> None:
        #: The scope of each piece of unfinished work that the job's code has handed to a thread.
        self.handed_over: list[Frame] = []
        #: By thread id: the scope whose work an executor's thread is doing, and the call that a thread began last.
        self.pool_threads: dict[int, Frame] = {}
        self.latest_calls: dict[int, Record] = {}
        #: The calls that have made contact, less those whose end is known to be on disk.
        self.in_contact: set[Frame] = set()
        #: The functions that were under way when contact that may have changed the world was made.
        self.made_contact: set[CodeType] = set()
        self.noting_contact = threading.RLock()
        self.counting_children = threading.Lock()
        #: The effects whose bodies are running.
        self.performing: set[Frame] = set()
        #: By absolute path: the plain code that has read a file or a folder, and in what way.
        self.readers: dict[str, dict[Frame, str]] = {}
        #: How each of those files stood when it was last read.
        self.versions: dict[str, object] = {}
        #: The records of code that is no unfinished call, and yet could not be replayed.
        self.notes: dict[str, Frame] = {}

    def has_thread_at_work(self, scope: Frame) -> bool:
        """An executor's thread that is inside a call does not count: a stop reaches it there, and unwinds it."""
        in_calls = [
            ident
            for ident, owner in self.pool_threads.copy().items()
            if owner is scope
            and (call := self.latest_calls.get(ident))
            and not call.finished
            and call.key.startswith(f"{scope.key}/")
        ]
        return self.handed_over.count(scope) > len(in_calls)
