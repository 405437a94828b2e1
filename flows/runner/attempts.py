"""The attempts that one `Runtime` has begun. Those that are held, or run in the background, outlive any call."""

from __future__ import annotations

import os
import threading
from concurrent.futures import Future, wait
from functools import cache
from weakref import WeakSet

from crewledger.flows.engine.attempt import Attempt
from crewledger.flows.engine.scopes.control import TAKEN
from crewledger.flows.registry.entries import Registry
from crewledger.flows.runner.async_methods import in_thread
from crewledger.flows.runner.execution import execute

#: When the `Runtime` closes, a held job gets this long to record the work that it has in flight.
_DRAIN_SECONDS = 8.0

_open: WeakSet[Attempts] = WeakSet()


class Attempts:
    def __init__(self, max_held: int) -> None:
        self._max_held = max_held
        self._running: dict[Attempt, Future[None]] = {}
        self._in_background: WeakSet[Attempt] = WeakSet()
        self._lock, self._closed = threading.Lock(), False

    def start(self, attempt: Attempt, registry: Registry, *, in_background: bool = False) -> Future[None] | None:
        """A thread of its own keeps the job off the caller's event loop, and leaves the caller free to stop it.

        After `close`, nothing starts in the background.
        """
        _open.add(self)
        attempt.waiter.may_hold = self._max_held > 0
        with self._lock:
            if in_background and self._closed:
                return None
            if in_background:
                self._in_background.add(attempt)
            ended = self._running[attempt] = in_thread(lambda: execute(attempt, registry))
        ended.add_done_callback(lambda _: self._running.pop(attempt, None))
        return ended

    def held_by(self, owner: str | None) -> tuple[Attempt, Future[None]] | None:
        """The attempt of this owner, if it was held here and may still write."""
        waited = ((attempt, ended) for attempt, ended in self._waited().items() if not attempt.control.abandoned)
        return next(((attempt, ended) for attempt, ended in waited if attempt.owner == owner), None)

    def throttled(self) -> dict[str, bool]:
        """The jobs that have waited for a rate limit in their present attempt, and whether each has a slot now."""
        attempts = (each for each in self._running.copy() if each.waiter.throttle.was_throttled)
        return {each.action_id: each.waiter.throttle.has_slot for each in attempts}

    def make_room(self) -> None:
        """Called when a job is held. Past the limit, those that have been held the longest leave memory."""
        _close_at_exit()
        held = {attempt: since for attempt in self._waited() if (since := attempt.waiter.held_since)}
        for attempt in sorted(held, key=held.__getitem__, reverse=True)[self._max_held :]:
            if self._max_held or not attempt.waiter.waits_for_children:
                attempt.waiter.release()

    def close_at_exit(self) -> None:
        _open.add(self)
        _close_at_exit()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            unheld = (each for each in self._in_background if not each.waiter.was_held)
            working = {attempt: ended for attempt in unheld if (ended := self._running.get(attempt))}
        for attempt in (*self._waited(), *working):
            attempt.control.draining = True
            attempt.waiter.nudge()
        # Nobody asked this process for these jobs, so none may be cut off in the middle of a call.
        wait([ended for attempt, ended in working.items() if not attempt.control.abandoned])
        waited = self._waited()
        wait([ended for attempt, ended in waited.items() if not attempt.control.abandoned], _DRAIN_SECONDS)
        for attempt in waited:
            attempt.control.stop(TAKEN)

    def _waited(self) -> dict[Attempt, Future[None]]:
        return {attempt: ended for attempt, ended in self._running.copy().items() if attempt.waiter.was_held}


@cache
def _close_at_exit() -> None:
    """Python joins the threads of executors before it runs `atexit`, and a waiting step is on one of those."""
    threading._register_atexit(_close_all)  # type: ignore[attr-defined]


def _close_all() -> None:
    for attempts in list(_open):
        attempts.close()


def _forget_in_child() -> None:
    for attempts in list(_open):
        attempts._running.clear()


os.register_at_fork(after_in_child=_forget_in_child)
