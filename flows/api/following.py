"""Following a job: waiting for it, and reading its events as they come."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from crewledger.flows.api.base import deadline_after
from crewledger.flows.api.reading import Reading
from crewledger.flows.model.errors import InvalidRequest
from crewledger.flows.model.phases import WAITING
from crewledger.flows.model.views import Job
from crewledger.flows.runner.async_methods import async_method, sleep
from crewledger.receipts.support.errors import StoreUnavailable

_FOR_A_PERSON = ("awaiting_approval", "awaiting_feedback")
_MOST_CHILDREN = 1000


class JobEvent(BaseModel):
    event: str
    #: Counts a job's events from 0, without gaps.
    sequence: int
    time: datetime
    data: dict[str, Any]

    @property
    def is_last(self) -> bool:
        return self.event in ("completed", "failed", "cancelled")


class Following(Reading):
    def wait(self, job_id: str, timeout: float | None = None) -> Job:
        """Return the job once it has ended or waits for a person, or its children do and none of them is at work.

        After `timeout` seconds this raises `TimeoutError`, and the job goes on.
        """
        deadline = deadline_after(timeout)
        return self._poll(job_id, deadline, lambda job: job.status != "running" or bool(waiting_for_people(self, job)))

    wait_async = async_method(wait)

    @abstractmethod
    def events(self, job_id: str, *, cursor: int = 0) -> Generator[JobEvent, None, None]:
        """Each event from the number `cursor` on, once and in order, until the job ends."""

    @abstractmethod
    def events_async(self, job_id: str, *, cursor: int = 0) -> AsyncGenerator[JobEvent, None]:
        """As `events`, for `async for`."""

    def _poll(self, job_id: str, deadline: float, is_ready: Callable[[Job], bool]) -> Job:
        began = time.monotonic()
        while not is_ready(job := self._look(job_id, deadline)):
            job_id, now = job.action_id, time.monotonic()
            if now >= deadline:
                raise TimeoutError(f"job {job_id!r} is still {job.phase}; it goes on, so wait again or cancel it")
            sleep(min(poll_pause(now - began), deadline - now))
        return job


def waiting_for_people(api: Reading, job: Job) -> list[Job]:
    """The job if it waits for a person. Otherwise those beneath it that do, once none beneath it is at work."""
    if job.phase in _FOR_A_PERSON:
        return [job]
    return [each for each in waiting_family(api, job) or () if each.phase in _FOR_A_PERSON]


def waiting_family(api: Reading, job: Job, also: Callable[[Job], bool] = lambda _: False) -> list[Job] | None:
    """The job and all that run beneath it, oldest first, if each waits or is `also` at rest. Otherwise None."""
    if job.phase not in WAITING:
        return [job] if also(job) else None
    if all(wait["kind"] != "jobs" for wait in job.waiting_for):
        return [job]
    children = []
    with suppress(StoreUnavailable):
        children = api.list(parent=job.action_id, status="running", limit=_MOST_CHILDREN)
    # The counts differ while the parent has yet to act on the end of a child.
    if not children or not job.children or min(job.children.running, _MOST_CHILDREN) != len(children):
        return None
    family = [job]
    for child in reversed(children):
        if (branch := waiting_family(api, child, also)) is None:
            return None
        family += branch
    return family


def poll_pause(seconds_waited: float) -> float:
    """A short wait ends promptly, and a long one costs a read a second."""
    return min(max(seconds_waited / 10, 0.01), 1.0)


def checked_cursor(cursor: int, job: Job) -> int:
    if type(cursor) is not int or not 0 <= cursor <= job.event_count:
        raise InvalidRequest(f"the cursor must be from 0 to {job.event_count}, the number of events so far")
    return cursor


def has_more(job: Job, cursor: int) -> bool:
    return job.status == "running" or cursor < job.event_count
