"""Whether any thread or task of a job can still make a call, judged from what each is blocked on.

A thread that is not recognised as blocked counts as busy, so a slow one is never taken for one that will not come.
"""

from __future__ import annotations

import dis
import linecache
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from crewledger.receipts.support.procedure import keep_loop_busy

#: The callbacks with which asyncio ends a wait that has run out of time.
TIMEOUT_CALLBACKS = ("_release_waiter", "_on_timeout", "_handle_timeout")
_OWNER = "crewledger_activity"
_WAITING_MODULES = ("threading", "queue", "crewledger.flows.seams.required.timeouts")
_LOCK_OPCODES = {dis.opmap.get(name) for name in ("BEFORE_WITH", "SETUP_WITH")}


class State(IntEnum):
    BLOCKED = 0
    #: It is inside native code that looks like a wait, such as a lock. Only staying there for a while confirms that.
    SEEMS_BLOCKED = 1
    #: It waits for something else, and will give up when its time runs out.
    TIMED = 2
    BUSY = 3


class Look(NamedTuple):
    #: The state of the most active thread.
    state: State
    #: Where each thread is. Two looks with equal places show that nothing moved between them.
    places: list[tuple[FrameType, int]]


class Activity:
    """The threads that work for one job, or for one item of a batch."""

    def __init__(self) -> None:
        self._queued: WeakKeyDictionary[ThreadPoolExecutor, int] = WeakKeyDictionary()
        self._lock = threading.Lock()
        #: Timed waits in progress that ran out in an earlier attempt, and so will lead to further calls.
        self.expected_timeouts: set[tuple[str, int]] = set()

    def adopt(self, thread: threading.Thread) -> None:
        vars(thread)[_OWNER] = self

    def count_queued(self, pool: ThreadPoolExecutor, change: int) -> None:
        with self._lock:
            self._queued[pool] = self._queued.get(pool, 0) + change

    def look(self) -> Look:
        threads = {thread for thread in threading.enumerate() if vars(thread).get(_OWNER) is self}
        with self._lock:
            # Queued work begins as soon as any thread of its pool is free.
            threads.update(*(pool._threads.copy() for pool, count in self._queued.items() if count))  # type: ignore[attr-defined]
        frames = sys._current_frames()
        state, places = State.BUSY if self.expected_timeouts else State.BLOCKED, []
        for thread in sorted(threads, key=id):
            if frame := frames.get(thread.ident or 0):
                try:
                    state = max(state, _state(frame, frames))
                except (AttributeError, LookupError, RuntimeError, TypeError):
                    # The thread runs on while it is looked at. It has left its frame or closed its loop, so it is busy.
                    state = State.BUSY
                places.append((frame, frame.f_lasti))
            elif thread.ident is None:
                state = State.BUSY
        return Look(state, places)


def _state(frame: FrameType, frames: dict[int, FrameType]) -> State:
    module, function = _module(frame), frame.f_code.co_name
    if (module, function) == ("threading", "wait") and "waiter" in frame.f_code.co_varnames:
        return _state_of_wait(frame)
    if module == "threading" and function in ("_wait_for_tstate_lock", "join"):
        known = frame.f_locals
        if known["self"].ident not in frames:
            return State.BUSY
        return State.BLOCKED if known["timeout"] in (None, -1) else State.TIMED
    if (module, function) == ("concurrent.futures.thread", "_worker"):
        known = frame.f_locals
        return State.BLOCKED if known["work_queue"].empty() and "work_item" not in known else State.BUSY
    caller = frame.f_back
    if (module, function) == ("selectors", "select") and caller and caller.f_code.co_name == "_run_once":
        return _state_of_loop(caller.f_locals["self"])
    at_lock = frame.f_code.co_code[frame.f_lasti] in _LOCK_OPCODES
    at_lock = at_lock or ".acquire(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
    in_idle_pool = module == "multiprocessing.pool" or (caller and _module(caller) == "multiprocessing.connection")
    return State.SEEMS_BLOCKED if at_lock or in_idle_pool else State.BUSY


def _state_of_wait(frame: FrameType) -> State:
    """`Condition.wait` is what futures, events, queues and semaphores block in."""
    known = frame.f_locals
    if known.get("waiter") not in known["self"]._waiters:
        return State.BUSY
    caller, in_queue = frame, False
    while _module(caller) in _WAITING_MODULES and caller.f_back:
        in_queue |= _module(caller) == "queue"
        if caller.f_code.co_name == "start":
            return State.BUSY
        if caller.f_code.co_name == "run" and (alarm := getattr(caller.f_locals.get("self"), "function", None)):
            # CrewAI's timer only resets its count of requests.
            return State.BLOCKED if str(getattr(alarm, "__module__", "")).startswith("crewai.") else State.BUSY
        caller = caller.f_back
    if known["timeout"] is None:
        return State.BLOCKED
    # Any other timed wait, such as that of an Event, may be a way to sleep.
    is_timeout = in_queue or _module(caller).startswith(("concurrent.", "multiprocessing.", "tqdm.", "opentelemetry."))
    return State.TIMED if is_timeout else State.BUSY


def _state_of_loop(loop: Any) -> State:
    # One descriptor is the loop's own, which only wakes it.
    if loop._ready or len(loop._selector.get_map() or ()) > 1:
        return State.BUSY
    alarms = [timer._callback for timer in list(loop._scheduled) if not timer.cancelled()]
    alarms = [alarm for alarm in alarms if alarm is not keep_loop_busy]
    if any(getattr(alarm, "expected", False) or not is_timeout_callback(alarm) for alarm in alarms):
        return State.BUSY
    return State.TIMED if alarms else State.BLOCKED


def is_timeout_callback(callback: Any) -> bool:
    return getattr(callback, "__name__", "") in TIMEOUT_CALLBACKS


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
