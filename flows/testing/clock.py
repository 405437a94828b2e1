"""Skipping time in a test."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from typing_extensions import Self

from crewledger.flows.model.job import JobState
from crewledger.flows.model.waits import KINDS, WaitKind
from crewledger.flows.runtime import Runtime
from crewledger.flows.store import index

#: A skip goes this far past a due time, so that rounding cannot leave the wait open.
_MARGIN_SECONDS = 0.001


@contextmanager
def time_ahead(seconds: Callable[[], float]) -> Iterator[None]:
    real, loaded = time.time, set(sys.modules)
    ahead = time.time = lambda: real() + seconds()
    try:
        yield
    finally:
        time.time = real
        # A module that was loaded meanwhile may have copied it, with `from time import time`.
        for name in sys.modules.copy().keys() - loaded:
            namespace = getattr(sys.modules.get(name), "__dict__", {})
            for copy in [key for key, value in namespace.copy().items() if value is ahead]:
                namespace[copy] = real


class Clock:
    """Inside its `with` block, `time.time()` in this process runs ahead by all that has been skipped."""

    def __init__(self, runtime: Runtime, skipped: float = 0) -> None:
        self.skipped = skipped
        self._jobs, self._runner, self._crews = runtime._jobs, runtime._runner, tuple(runtime._registry.entries)

    def __enter__(self) -> Self:
        self._patches = ExitStack()
        self._patches.enter_context(time_ahead(lambda: self.skipped))
        self._runner.returns_at_every_wait = True
        return self

    def __exit__(self, *_: object) -> None:
        self._patches.close()
        self._runner.returns_at_every_wait = False

    def skip(self, duration: float | timedelta) -> None:
        """Go through each due time in turn, and return once every job has ended or waits again."""
        seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
        if not 0 <= seconds < math.inf:
            raise ValueError(f"time can only be skipped forwards, and not by {duration!r}")
        end = self.skipped + seconds
        while self.skipped < end:
            due_in = self.next_due(self.run_jobs())
            self.skipped = end if due_in is None else min(end, self.skipped + due_in)
        self.run_jobs()

    def run_jobs(self) -> list[JobState]:
        """Run all that can go on, one job at a time and oldest first. Returns the jobs that are still open."""
        before, jobs = None, self._open_jobs()
        while before != (now := [(job.id, job.event_count) for job in jobs]):
            for job in jobs:
                self._runner.run(job, wait_for_turn=False)
            before, jobs = now, self._open_jobs()
        return jobs

    def next_due(self, jobs: list[JobState], kinds: Collection[WaitKind] = KINDS) -> float | None:
        """How many seconds to skip for the next wait of these kinds to be over."""
        times = [wait.due_at for job in jobs for wait in job.waiting_for if wait.due_at and wait.kind in kinds]
        return max(min(times) - time.time(), 0) + _MARGIN_SECONDS if times else None

    def _open_jobs(self) -> list[JobState]:
        jobs = map(self._jobs.states.brief, index.running(self._jobs.database))
        return sorted((job for job in jobs if job.crew_id in self._crews), key=lambda job: job.id)
