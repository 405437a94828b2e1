"""Following a job: waiting for it, and reading its events as they come."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from crewledger.flows.api.base import Base, deadline_after
from crewledger.flows.model.errors import InvalidRequest
from crewledger.flows.model.views import Job
from crewledger.flows.runner.async_methods import async_method, sleep


class JobEvent(BaseModel):
    event: str
    #: Counts a job's events from 0, without gaps.
    sequence: int
    time: datetime
    data: dict[str, Any]

    @property
    def is_last(self) -> bool:
        return self.event in ("completed", "failed", "cancelled")


class Following(Base):
    def wait(self, job_id: str, timeout: float | None = None) -> Job:
        """Return the job once it has ended or waits for a person.

        After `timeout` seconds this raises `TimeoutError`, and the job goes on.
        """
        return self._poll(job_id, deadline_after(timeout), lambda job: job.status != "running" or needs_person(job))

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


def needs_person(job: Job) -> bool:
    return job.phase in ("awaiting_approval", "awaiting_feedback")


def poll_pause(seconds_waited: float) -> float:
    """A short wait ends promptly, and a long one costs a read a second."""
    return min(max(seconds_waited / 10, 0.01), 1.0)


def checked_cursor(cursor: int, job: Job) -> int:
    if type(cursor) is not int or not 0 <= cursor <= job.event_count:
        raise InvalidRequest(f"the cursor must be from 0 to {job.event_count}, the number of events so far")
    return cursor


def has_more(job: Job, cursor: int) -> bool:
    return job.status == "running" or cursor < job.event_count
