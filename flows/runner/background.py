"""Due work in an open `Runtime`: one thread looks for it, and each job runs on a thread of its own."""

from __future__ import annotations

import contextvars
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from math import inf

from crewledger.flows.model.errors import UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.model.plans import CrewPlan
from crewledger.flows.runner.async_methods import in_thread
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.queueing.due_work import DueWork
from crewledger.flows.service.queueing.picker import Pick, Throttled
from crewledger.flows.store.waits import has_waited_unattended
from crewledger.receipts import StoreError

log = logging.getLogger("crewledger")

_POLL_SECONDS = 0.25
#: So long after it is opened, a `Runtime` runs only what it was asked to. A script that just looks is gone by then.
_SETTLE_IN_SECONDS = 1.0
#: How long a job that was left alone, or could not be run, is not looked at again.
_SKIP_SECONDS = 5.0


class Background:
    """`attempt` runs a job until it ends or waits, and says whether it could claim it. See `Attempts.throttled`."""

    def __init__(
        self,
        jobs: Jobs,
        plans: Mapping[str, CrewPlan],
        attempt: Callable[[str], bool],
        throttled: Callable[[], dict[str, bool]],
        max_concurrency: int,
    ) -> None:
        self._jobs, self._attempt, self._throttled, self._slots = jobs, attempt, throttled, max_concurrency
        self.due = DueWork(jobs, plans)
        self._lock, self._woken = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._closed = False
        #: On the monotonic clock: from when it takes up the jobs of other processes.
        self._takes_all_from = inf
        self._followed: set[str] = set()
        #: The jobs that a caller is running, and the crews of those that wait for their turn.
        self._in_foreground: Counter[str] = Counter()
        self._blocking_crews: Counter[str] = Counter()
        self._running: dict[str, Pick] = {}
        self._skipped: dict[str, float] = {}
        self._last_trouble = ""

    def take_all(self) -> None:
        """From now on, run all due work of the registry's crews."""
        self.due.start_schedules()
        self._takes_all_from = time.monotonic() + _SETTLE_IN_SECONDS
        self._start()

    def follow(self, job: JobState) -> None:
        """Run this job, and those beneath it, whenever they can go on."""
        if job.action_id in self._followed:
            return
        if not (self._takes_all() and self._is_unattended(job)):
            self._followed.add(job.action_id)
            self._skipped = {}
        self._start()
        if job.phase == "queued" or job.children:
            self._woken.set()

    @contextmanager
    def in_foreground(self, job: JobState) -> Iterator[None]:
        with self._counted(self._in_foreground, job.action_id):
            yield

    @contextmanager
    def clearing_the_way_for(self, job: JobState) -> Iterator[None]:
        """A limit or an earlier turn holds this job, and whoever ran the jobs in its way may have died."""
        with self._counted(self._blocking_crews, job.crew_id):
            self._skipped = {}
            self._start()
            yield

    def stop(self) -> None:
        """Begin no more attempts."""
        with self._lock:
            self._closed = True
        self._woken.set()
        if self._thread:
            self._thread.join()

    @contextmanager
    def _counted(self, counter: Counter[str], key: str) -> Iterator[None]:
        with self._lock:
            counter[key] += 1
        try:
            yield
        finally:
            with self._lock:
                counter -= Counter([key])

    def _start(self) -> None:
        with self._lock:
            if self._thread is None and not self._closed:
                self._thread = threading.Thread(target=self._keep_looking, name="crewledger-due-work", daemon=True)
                contextvars.Context().run(self._thread.start)

    def _keep_looking(self) -> None:
        while not self._closed:
            self._woken.clear()
            try:
                if self._takes_all() or self._followed or self._blocking_crews:
                    self._look()
            except Exception as error:
                self._report(error)
            self._woken.wait(_POLL_SECONDS)

    def _look(self) -> None:
        now = time.monotonic()
        self._skipped = {action_id: end for action_id, end in self._skipped.copy().items() if end > now}
        with self._lock:
            busy = {*self._running, *self._in_foreground}
        owned = {row["action_id"] for row in self._jobs.queue.owned()} - busy
        if not self.due.catch_up(busy | {each for each in owned if not self._takes(each)}).any_queued:
            return
        while not self._closed:
            running, has_slot = self._running.copy(), self._throttled()
            free = self._slots - sum(has_slot.get(action_id, True) for action_id in running)
            throttled, skip = Throttled(has_slot, self._slots), {*busy, *self._skipped.copy()}
            if free <= 0 or not (picks := self.due.pick(free, [*running.values()], skip, throttled)):
                return
            for pick in picks:
                busy.add(pick.action_id)
                if self._takes(pick.action_id):
                    self._running[pick.action_id] = pick
                    in_thread(partial(self._run, pick.action_id))
                else:
                    self._skipped[pick.action_id] = min(now + _SKIP_SECONDS, self._next_change_of_mind(now))

    def _run(self, action_id: str) -> None:
        claimed = False
        try:
            with suppress(UnknownId):
                claimed = self._attempt(action_id)
                if action_id in self._followed and self._jobs.states.brief(action_id).status != "running":
                    self._followed.discard(action_id)
        except Exception as error:
            self._skipped[action_id] = time.monotonic() + _SKIP_SECONDS
            self._report(error)
        finally:
            del self._running[action_id]
        if claimed:
            self._woken.set()

    def _takes(self, action_id: str) -> bool:
        try:
            job = self._jobs.states.brief(action_id)
        except (StoreError, UnknownId):
            return False
        if action_id in self._followed or job.crew_id in self._blocking_crews:
            return True
        return (self._takes_all() and self._is_unattended(job)) or bool(job.parent and self._takes(job.parent))

    def _takes_all(self) -> bool:
        return time.monotonic() >= self._takes_all_from

    def _next_change_of_mind(self, now: float) -> float:
        return self._takes_all_from if now < self._takes_all_from else inf

    def _is_unattended(self, job: JobState) -> bool:
        """A job that a caller was running when it crashed, or that a person's answer let go, stays for a caller."""
        return bool(not job.attended or job.parent or job.compensation) or has_waited_unattended(
            self._jobs.database, job.id
        )

    def _report(self, error: Exception) -> None:
        if str(error) != self._last_trouble and not self._closed:
            self._last_trouble = str(error)
            log.error("due work could not be run: %s", error, exc_info=not isinstance(error, StoreError))
