"""The order in which calls ended in earlier attempts, and each call's wait for its turn in that order.

A timeout that ran out is a record in the same order, so a call that was too late the first time is too late again.
"""

from __future__ import annotations

import asyncio
import heapq
import time
from collections import Counter
from itertools import pairwise
from math import inf

from crewledger.flows.engine.scopes.control import needs_review
from crewledger.flows.engine.scopes.frame import Frame
from crewledger.flows.engine.scopes.order.pauses import Ending, Pauses, Reason
from crewledger.flows.engine.scopes.run import Run
from crewledger.flows.store.records import SKIPPED, Kind, Record
from crewledger.receipts.support.procedure import Procedure

_CALLS = ("model", "effect", "read", "callback", "feedback", "wait")
_CONTAINERS = ("crew", "flow", "agent", "task", "delegation")
#: The least time that the receiver of a result gets to act on it, if it never comes to rest.
_HANDOVER_SECONDS = 0.05


class Turns:
    """There is one for a job, and one for each item of a batch, since items do not wait for each other."""

    def __init__(self, run: Run, item: str) -> None:
        self.pauses = Pauses(run, item)
        #: What cancelled each call that was cancelled again, by its key.
        self.cancellations: dict[str, BaseException] = {}
        self._run = run
        self._due: list[tuple[int, str, Record]] = []
        self._expected: set[str] = set()
        self._done: set[str] = set()
        #: Records that were taken to be missing, and how that was decided.
        self._passed_over: dict[str, Ending] = {}
        self._previous: Record | None = None
        self._last_write = 0
        #: By scope: the call that was made in it and returned last, and when.
        self._returned: dict[str, tuple[Record, float]] = {}
        #: By the place of a timed wait in the code: how many have begun, and the recorded timeouts, the next one last.
        self._waits: Counter[str] = Counter()
        self._timeouts: dict[str, list[Record]] = {}
        self._latest_timeout: dict[str, Record] = {}

    def expect_inside(self, key: str) -> None:
        """Replay is entering this scope, so it will come to the records in it. Hold the run's lock."""
        journal, found, entered = self._run.journal, [], [key]
        while entered:
            for record in journal.children.get(entered.pop(), {}).values():
                if record.key in self._expected or record.key in self._run.seen or record.kind == "item":
                    continue
                self._expected.add(record.key)
                found.append(record)
                replays = journal.replays(record)
                if replays and record.ended and _takes_a_turn(record):
                    heapq.heappush(self._due, (record.ended, record.key, record))
                if not (record.kind in SKIPPED and (replays or record.body.get("happened"))):
                    entered.append(record.key)
        for record in sorted((each for each in found if "timed_wait" in each.body), key=lambda each: -each.began):
            self._timeouts.setdefault(record.key.rpartition("#")[0], []).append(record)
        times = sorted((r.attempt, at) for r in found for at in (r.started_at, r.finished_at) if at)
        gaps = (later - earlier for (one, earlier), (other, later) in pairwise(times) if one == other)
        self.pauses.longest_gap = max([self.pauses.longest_gap, *gaps])

    def forget(self, records: list[Record]) -> None:
        """Stop waiting for these records and those inside them, since their scope has ended without them."""
        with self._run.lock:
            while records and self._due:
                key = records.pop().key
                self._done.add(key)
                records += self._run.journal.children.get(key, {}).values()
        self.pauses.note_progress()

    def wait(self, scope: Frame, kind: Kind, key: str, record: Record | None) -> Procedure[None]:
        """Return when a call may be replayed, or made. One that is made goes after all that is replayed."""
        self.pauses.note_progress()
        if record and self._run.journal.replays(record):
            if kind != "step" and record.body.get("cancelled"):
                yield from self._wait_for_cancellation(scope, record)
            elif kind not in _CONTAINERS:
                yield from self.take_turn(scope, record)
        elif kind in _CALLS and self._due:
            ending = yield from self.pauses.pause(lambda: self._is_next(key, inf), Reason.REPLAY_TO_END)
            self._run.check(scope)
            if ending is Ending.GAVE_UP:
                self._pass_over(key, inf, ending)

    def take_turn(self, scope: Frame, record: Record) -> Procedure[None]:
        """The turn passes on once the record's key is in `run.seen`."""
        key, ended = record.key, record.ended
        if not ended or key not in self._expected or key in self._run.seen or not _takes_a_turn(record):
            return
        if key in self._passed_over:
            self._check_latecomer(scope, record)
            return
        if has_to_wait := not self._is_next(key, ended):
            ending = yield from self.pauses.pause(lambda: self._is_next(key, ended), Reason.TURN, ended)
            self._run.check(scope)
            if ending is not Ending.MET:
                self._pass_over(key, ended, ending)
        previous = self._previous
        if previous and (has_to_wait or record.began < (previous.ended or 0)) and not _nested(key, previous.key):
            # Whoever got the previous result must act on it first. It has as long as it had the first time.
            gap = (record.finished_at or 0) - (previous.finished_at or 0) if record.attempt == previous.attempt else 0
            deadline = time.monotonic() + max(gap, _HANDOVER_SECONDS)
            yield from self.pauses.pause(lambda: time.monotonic() > deadline, Reason.PREVIOUS_RESULT, ended)
            self._run.check(scope)
        self._previous = record
        if record.body.get("writes"):
            self._last_write = max(self._last_write, ended)

    def note_return(self, scope: Frame, record: Record) -> None:
        """A call that was made is returning to the user's code, which may care which of several comes first."""
        if not (caller := scope.parent) or caller.kind not in SKIPPED:
            return
        run, now = self._run, time.monotonic()
        with run.lock:
            previous, returned_at = self._returned.get(caller.key, (None, 0.0))
            self._returned[caller.key] = record, now
            if not (previous and previous.ended and record.ended and record.began < previous.ended):
                return
            if record.ended < previous.ended and not record.body.get("writes"):
                # The other call returned first, though it ended later. Record the order that the caller saw.
                record.ended = run.journal.tick()
                run.recorder.put(record)
            if now - returned_at < _HANDOVER_SECONDS:
                reason = f"calls in {caller.place()} ended too close together to tell which result was taken first"
                run.journal.unmatchable.setdefault(caller.key, reason)

    def end_container(self, record: Record) -> None:
        if self._due:
            self._done.add(record.key)
            self.pauses.note_progress()

    def was_too_late(self, record: Record) -> bool:
        """Whether a timeout ran out while this call was in flight, so that its caller may never have had its result."""
        timeouts = (each for each in list(self._run.journal.records.values()) if "timed_wait" in each.body)
        return any(record.began < (each.ended or 0) < (record.ended or 0) for each in timeouts)

    def begin_timed_wait(self, place: str) -> tuple[int, bool]:
        """The number of this wait among those at its place, and whether an earlier attempt saw it run out."""
        with self._run.lock:
            self._waits[place] += 1
            number = self._waits[place]
            recorded = self._timeouts.get(place, [])
            return number, any(each.body["timed_wait"][0] <= number <= each.body["timed_wait"][1] for each in recorded)

    def note_timeout(self, scope: Frame, place: str, number: int, expected: bool) -> None:
        run = self._run
        with run.lock:
            if expected:
                for record in self._timeouts[place]:
                    if record.body["timed_wait"][1] == number:
                        self._done.add(record.key)
                        self._previous = record
            elif run.journal.children.get(scope.key) and not run.control.halt:
                self._record_timeout(place, number)
        self.pauses.note_progress()

    def _record_timeout(self, place: str, number: int) -> None:
        run, latest = self._run, self._latest_timeout.get(place)
        if latest and latest.ended == run.journal.clock and latest.body["timed_wait"][1] == number - 1:
            # A loop that polls makes one record for as long as nothing else happens.
            run.finish(latest, {"timed_wait": [latest.body["timed_wait"][0], number]})
            return
        record = self._latest_timeout[place] = run.begin(f"{place}#{run.journal.tick()}", "memo", "timeout")
        run.finish(record, {"result": None, "timed_wait": [number, number]})

    def _wait_for_cancellation(self, scope: Frame, record: Record) -> Procedure[None]:
        try:
            yield from self.pauses.pause(lambda: False, Reason.CANCELLATION)
        except asyncio.CancelledError as cancellation:
            self.cancellations[record.key] = cancellation
            return
        self._run.check(scope)
        # Nothing cancels it any more, so it is made again.
        with self._run.lock:
            self._run.journal.retries.add(record.key)
        self.forget([record])

    def _next(self) -> Record | None:
        with self._run.lock:
            while self._due and ((key := self._due[0][1]) in self._run.seen or key in self._done):
                heapq.heappop(self._due)
            return self._due[0][2] if self._due else None

    def _is_next(self, key: str, ended: float) -> bool:
        first = self._next()
        return first is None or ended <= (first.ended or inf) or _nested(key, first.key)

    def _pass_over(self, key: str, ended: float, ending: Ending) -> None:
        with self._run.lock:
            while not self._is_next(key, ended):
                self._passed_over[heapq.heappop(self._due)[1]] = ending

    def _check_latecomer(self, scope: Frame, record: Record) -> None:
        """A call may come out of turn where the program allows no other order, unless that would undo a later write."""
        # Since format 2, each write says when it was made, and an older one gives way to a newer.
        undoes_a_write = record.format == 1 and record.body.get("writes") and (record.ended or 0) < self._last_write
        if undoes_a_write or self._passed_over[record.key] is Ending.GAVE_UP:
            message = (
                f"{record.kind} {record.name!r} in {scope.place()} came after calls that it had preceded in an earlier "
                "attempt; resume the job to try again, or fork from before it"
            )
            self._run.control.abort(scope, needs_review("ReplayDrift", message))


def _takes_a_turn(record: Record) -> bool:
    if record.kind in _CONTAINERS:
        return record.status == "returned"
    # Steps have an order of their own, in which the finished ones go before all calls of the unfinished.
    return record.kind in _CALLS or "timed_wait" in record.body


def _nested(key: str, other: str) -> bool:
    return key.startswith(f"{other}/") or other.startswith(f"{key}/")
