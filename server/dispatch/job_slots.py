"""The slots that one attempt has: its own, and those lent to a batch one item at a time.

Items, new jobs and held jobs that have been answered wait for the same semaphore, so none starves another.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Literal


class JobSlots:
    """Begins with the attempt's own slot already taken."""

    def __init__(self, slots: asyncio.Semaphore, tell_worker: Callable[[Literal["lend", "go"]], None]) -> None:
        self._slots, self._tell_worker = slots, tell_worker
        self._taken = {"go": 1, "lend": 0}
        self._asking: dict[str, asyncio.Task[None]] = {}

    def on_report(self, report: str) -> None:
        if report == "borrow":
            self._asking["lend"] = asyncio.create_task(self._take("lend"))
        elif report == "woken" and self._taken["go"]:
            self._tell_worker("go")
        elif report == "woken" and "go" not in self._asking:
            self._asking["go"] = asyncio.create_task(self._take("go"))
        elif report == "give_back":
            self._free("lend", 1)
        elif report in ("held", "throttled"):
            if asking := self._asking.pop("go", None):
                asking.cancel()
            self._free_all()

    def close(self) -> None:
        """The attempt is over, however it ended."""
        for asking in self._asking.values():
            asking.cancel()
        self._free_all()

    async def _take(self, order: Literal["lend", "go"]) -> None:
        await self._slots.acquire()
        self._asking.pop(order, None)
        self._taken[order] += 1
        self._tell_worker(order)

    def _free_all(self) -> None:
        for order, count in self._taken.items():
            self._free(order, count)

    def _free(self, order: str, count: int) -> None:
        for _ in range(min(count, self._taken[order])):
            self._taken[order] -= 1
            self._slots.release()
