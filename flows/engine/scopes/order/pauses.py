"""Calls that wait for other calls to be replayed. One thread watches them, and notices when none of those can come."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from math import inf

from crewledger.flows.engine.scopes.order.activity import Activity, Look, State
from crewledger.flows.engine.scopes.run import Run
from crewledger.receipts.support.procedure import Procedure

#: Code that polls or sleeps forever looks as if it could still make a call. Waiting for it ends after this long
#: without progress, plus twice the longest gap in the journal. That can stop a job, and cannot change its result.
GIVE_UP_SECONDS = 30.0
_CONFIRM_SECONDS = 0.25
_LOOK_SECONDS = (0.0002, 0.02)


class Ending(Enum):
    MET = "the condition holds"
    STALLED = "nothing in the job can move unless a paused call does"
    GAVE_UP = "the job is busy, and has made no progress for too long"


class Reason(IntEnum):
    """Why a call is paused. If all are stuck, the call with the lowest reason is let go, as that risks least."""

    PREVIOUS_RESULT = 0
    BETTER_MATCH = 1
    TURN = 2
    REPLAY_TO_END = 3
    CANCELLATION = 4
    MISSING_CALL = 5


@dataclass(eq=False)
class _Pause:
    until: Callable[[], bool]
    rank: tuple[Reason, int]
    ended: Future[Ending] = field(default_factory=Future)


class Pauses:
    def __init__(self, run: Run, item: str) -> None:
        self.activity = Activity()
        self.longest_gap = 0.0
        #: Whether a wait has been given up. The job then has a thread or a task that may never come to rest.
        self.gave_up = False
        self._run, self._item = run, item
        self._paused: dict[_Pause, None] = {}
        self._lock = threading.Lock()
        self._nudged = threading.Event()
        self._watching = False
        self._moved_at = 0.0

    def pause(self, until: Callable[[], bool], reason: Reason, place: int = 0) -> Procedure[Ending]:
        """`until` is tested on another thread. A stop of the job ends the pause as if it held."""
        if until():
            return Ending.MET
        pause = _Pause(until, (reason, place))
        pause.ended.set_running_or_notify_cancel()
        with self._lock:
            self._paused[pause] = None
            start, self._watching = not self._watching, True
        self.note_progress()
        try:
            if start:
                watcher = threading.Thread(target=self._watch, name="crewledger-replay", daemon=True)
                contextvars.Context().run(watcher.start)
            ending: Ending = yield pause.ended
        finally:
            with self._lock:
                self._paused.pop(pause, None)
        return ending

    def note_progress(self) -> None:
        if self._watching:
            self._moved_at = time.monotonic()
            self._nudged.set()

    def _watch(self) -> None:
        last: Look | None = None
        still_since, rest = inf, _LOOK_SECONDS[0]
        while True:
            self._nudged.clear()
            with self._lock:
                paused = list(self._paused)
                if not paused:
                    self._watching = False
                    return
            try:
                # Look first: once all threads are known to be blocked, none can make a condition true any more.
                look, now = self.activity.look(), time.monotonic()
                if met := [pause for pause in paused if self._run.control.halt or pause.until()]:
                    self._end(met, Ending.MET)
                    last = None
                    continue
                if look != last or self._nudged.is_set():
                    last, still_since = look, now
                    if look.state is not State.BUSY:
                        continue
                elif self._is_stall(look.state, paused, now - still_since):
                    self._end([min(paused, key=lambda pause: pause.rank)], Ending.STALLED)
                    last = None
                    continue
                if self._has_waited_too_long(now):
                    self.gave_up = True
                    self._end([min(paused, key=lambda pause: pause.rank)], Ending.GAVE_UP)
            except Exception as fault:
                self._end(paused, fault)
            rest = _LOOK_SECONDS[0] if self._nudged.wait(rest) else min(2 * rest, _LOOK_SECONDS[1])

    def _is_stall(self, state: State, paused: list[_Pause], still_for: float) -> bool:
        if state is State.BUSY:
            return False
        first = min(pause.rank[0] for pause in paused)
        if state is State.TIMED and first > Reason.BETTER_MATCH:
            return all(pause.rank[0] is not Reason.CANCELLATION for pause in paused) and still_for >= _CONFIRM_SECONDS
        return state is not State.SEEMS_BLOCKED or still_for >= _CONFIRM_SECONDS

    def _has_waited_too_long(self, now: float) -> bool:
        run = self._run
        for scope in run.control.in_flight.copy():
            # A call that is really being made will end, however long it takes.
            is_call = scope.kind in ("model", "effect", "read") and not run.journal.children.get(scope.key)
            if is_call and scope.item == self._item:
                self._moved_at = now
        return now - self._moved_at > GIVE_UP_SECONDS + 2 * self.longest_gap

    def _end(self, pauses: list[_Pause], ending: Ending | Exception) -> None:
        self.note_progress()
        for pause in pauses:
            with self._lock:
                self._paused.pop(pause, None)
            if pause.ended.done():
                continue
            if isinstance(ending, Exception):
                pause.ended.set_exception(ending)
            else:
                pause.ended.set_result(ending)
