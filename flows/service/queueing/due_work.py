"""What is due, and who goes next. A server and an open `Runtime` both poll this."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from math import inf
from typing import NamedTuple, TypeVar

from crewledger.flows.model.errors import Refusal
from crewledger.flows.model.job import JobState
from crewledger.flows.model.phases import OWNED
from crewledger.flows.model.plans import CrewPlan
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.queueing.picker import Pick, Picker, Throttled
from crewledger.flows.service.queueing.scheduler import Scheduler
from crewledger.receipts import StoreError

log = logging.getLogger("crewledger")
T = TypeVar("T")

#: How often jobs that are held by another process are checked for a dead owner.
_CHECK_HELD_SECONDS = 30.0


class Found(NamedTuple):
    #: The action ids of the jobs that were changed.
    changed: list[str]
    #: Those whose work must stop.
    stopping: list[str]
    #: Whether `pick` is worth calling.
    any_queued: bool


class DueWork:
    """`check_owners_seconds` is how often jobs that execute in another process are checked for a dead owner."""

    def __init__(
        self, jobs: Jobs, plans: Mapping[str, CrewPlan], *, auto_resume: bool = True, check_owners_seconds: float = 0.0
    ) -> None:
        self._jobs, self._plans = jobs, plans
        self._auto_resume, self._check_owners_seconds = auto_resume, check_owners_seconds
        self._picker = Picker(jobs, plans)
        self._scheduler: Scheduler | None = None
        self._last_checked_held = self._last_checked_owners = -inf
        self._reported: set[str] = set()

    def start_schedules(self) -> None:
        """Store the registry's schedules. From now on `catch_up` fires them."""
        scheduler = Scheduler(self._jobs, self._plans)
        self._try(scheduler.register)
        self._scheduler = scheduler

    def catch_up(self, ours: Collection[str] = ()) -> Found:
        """Deal with timeouts, due waits, dead owners and schedules. `ours` are the jobs that this process runs."""
        jobs = self._jobs
        changed = jobs.states.overdue(list(self._plans))
        for action_id in changed:
            self._try(partial(jobs.request_stop, action_id, "timeout"))
        changed += [job.action_id for job in jobs.decisions.catch_up()]
        changed += jobs.settle_all_due_waits()
        owned = {row["action_id"]: row["phase"] for row in jobs.queue.owned() if row["crew_id"] in self._plans}
        now = time.monotonic()
        if now - self._last_checked_held > _CHECK_HELD_SECONDS:
            self._last_checked_held = now
            self._recover(jobs.states.held(), ours)
        if now - self._last_checked_owners >= self._check_owners_seconds:
            self._last_checked_owners = now
            changed += self._recover(owned, ours)
        if self._scheduler:
            self._try(self._scheduler.fire_due)
        stopping = [action_id for action_id, phase in owned.items() if phase == "cancelling"]
        return Found(changed, stopping, self._picker.has_candidates())

    def pick(
        self, count: int, taken: Collection[Pick] = (), skip: Collection[str] = (), throttled: Throttled | None = None
    ) -> list[Pick]:
        """Up to `count` jobs to start now. `taken` are the picks that have not ended. For one thread at a time."""
        return self._picker.pick(count, taken, skip, throttled)

    def may_start(self, job: JobState) -> bool:
        """False while a pause, a limit or an earlier job of its session holds a queued job."""
        limits = self._plans[job.crew_id].limits if job.crew_id in self._plans else None
        return not self._jobs.pauses.holds(job.crew_id) and not self._jobs.queue.is_blocked(job, limits)

    def _recover(self, action_ids: Collection[str], ours: Collection[str]) -> list[str]:
        """Returns those that no attempt owns afterwards."""
        recover = partial(self._jobs.recover, auto_resume=self._auto_resume)
        found = (self._try(partial(recover, action_id)) for action_id in action_ids if action_id not in ours)
        return [job.action_id for job in found if job and job.phase not in OWNED]

    def _try(self, change: Callable[[], T]) -> T | None:
        """One job that cannot be read or written must not hold up the others, nor fill the log."""
        try:
            return change()
        except (StoreError, Refusal) as error:
            if str(error) not in self._reported:
                self._reported.add(str(error))
                log.error("%s", error)
            return None
