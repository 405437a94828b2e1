"""Gives up a job's slot while all that the job does is wait for a rate limit."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Literal

from crewledger.flows.engine.scopes.frame import Frame


class Throttle:
    """`at_work` gives the calls in flight that are not waiting. A slot that is asked for comes as a call of `grant`."""

    def __init__(
        self, at_work: Callable[[], set[Frame]], give_up_slot: Callable[[], None], ask_for_slot: Callable[[], None]
    ) -> None:
        #: Whether the attempt has ever given up its slot.
        self.was_throttled = False
        #: Called whenever all the work is seen to wait.
        self.on_idle: Callable[[], None] = lambda: None
        self._at_work, self._give_up_slot, self._ask_for_slot = at_work, give_up_slot, ask_for_slot
        self._slot: Literal["taken", "given up", "asked for"] = "taken"
        #: By request id: the scope of each call that waits, and whether its limits have room for it.
        self._calls: dict[str, tuple[Frame, bool]] = {}
        self._lock = threading.RLock()

    @property
    def has_slot(self) -> bool:
        return self._slot == "taken"

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def note(self, request_id: str, scope: Frame, *, has_room: bool) -> None:
        """Called again and again while a call waits, since the work beside it may begin or end."""
        at_work = self._at_work()
        with self._lock:
            self._calls[request_id] = scope, has_room
            around = {outer for waiting, _ in self._calls.values() for outer in waiting.lineage()}
            if at_work - around or any(has_room for _, has_room in self._calls.values()):
                self._take_slot_back()
                return
            self.on_idle()
            if self._slot != "given up":
                self._slot, self.was_throttled = "given up", True
                self._give_up_slot()

    def end(self, request_id: str) -> None:
        with self._lock:
            self._calls.pop(request_id, None)
            self._take_slot_back()

    def grant(self) -> None:
        with self._lock:
            if self._slot == "asked for":
                self._slot = "taken"

    def _take_slot_back(self) -> None:
        if self._slot == "given up":
            self._slot = "asked for"
            self._ask_for_slot()
