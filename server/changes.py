"""Wakes the requests that wait on a job. They read from the store, so nothing piles up for a slow one."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from crewledger.receipts.support.errors import StoreUnavailable

T = TypeVar("T")

# No notification comes for a change that another process makes, so a request reads the store this often anyway.
_LOOK_AGAIN_SECONDS = 1.0
_OUTAGE_SECONDS = 60.0


class Closing(Exception):
    """The server is shutting down."""


class Watcher:
    def __init__(self, changes: Changes, *, every_event: bool) -> None:
        self.every_event = every_event
        self.woken = asyncio.Event()
        self.trouble: Exception | None = None
        self._changes = changes

    async def wait(self) -> None:
        """Return when the job may have changed since the last wait."""
        if self._changes.closed and not self.woken.is_set():
            raise Closing
        timer = asyncio.get_running_loop().call_later(_LOOK_AGAIN_SECONDS, self.woken.set)
        try:
            await self.woken.wait()
        finally:
            timer.cancel()
        self.woken.clear()
        if self.trouble:
            raise self.trouble

    async def read(self, call: Callable[..., T], *arguments: Any) -> T:
        """Read from the store. The job goes on through a restart of the database, and so does the wait for it."""
        patience = time.monotonic() + _OUTAGE_SECONDS
        while True:
            try:
                return await asyncio.to_thread(call, *arguments)
            except StoreUnavailable:
                if time.monotonic() > patience:
                    raise
            await self.wait()


class Changes:
    def __init__(self) -> None:
        self.closed = False
        self._watchers: defaultdict[str, set[Watcher]] = defaultdict(set)

    @contextmanager
    def watch(self, action_id: str, *, every_event: bool = False) -> Iterator[Watcher]:
        watcher = Watcher(self, every_event=every_event)
        self._watchers[action_id].add(watcher)
        try:
            yield watcher
        finally:
            self._watchers[action_id].discard(watcher)
            if not self._watchers[action_id]:
                del self._watchers[action_id]

    def watched(self) -> list[str]:
        return list(self._watchers)

    def notify(self, action_id: str, *, only_events: bool = False) -> None:
        for watcher in self._watchers.get(action_id, ()):
            if watcher.every_event or not only_events:
                watcher.woken.set()

    def fail(self, trouble: Exception, *, spare: Container[str]) -> None:
        """Raise `trouble` in every waiting request, except those of the jobs in `spare`."""
        for action_id, watchers in self._watchers.items():
            if action_id not in spare:
                for watcher in watchers:
                    watcher.trouble = trouble
                self.notify(action_id)

    def close(self) -> None:
        self.closed = True
        for action_id in self._watchers:
            self.notify(action_id)
