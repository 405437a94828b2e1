"""Free slots lent to a batch, one item at a time. Items and jobs wait in one line, so neither starves the other."""

from __future__ import annotations

import asyncio
from collections.abc import Callable


class Loans:
    def __init__(self, slots: asyncio.Semaphore, tell_worker: Callable[[], None]) -> None:
        self._slots, self._tell_worker = slots, tell_worker
        self._held = 0
        self._asking: asyncio.Task[None] | None = None

    def hear(self, report: str) -> None:
        if report == "borrow":
            self._asking = asyncio.create_task(self._lend())
        elif self._held:
            self._held -= 1
            self._slots.release()

    def close(self) -> None:
        """The attempt is over, however it ended."""
        if self._asking:
            self._asking.cancel()
        while self._held:
            self.hear("give_back")

    async def _lend(self) -> None:
        await self._slots.acquire()
        self._held += 1
        self._tell_worker()
