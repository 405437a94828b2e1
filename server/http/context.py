"""What the routes work with."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from aiohttp import web

from crewledger.flows.service.jobs import Jobs
from crewledger.server.changes import Changes
from crewledger.server.http.messages import Refused
from crewledger.server.settings import Settings


class Dispatcher(Protocol):
    """Gets stored jobs to a supervisor. It finds them in the store by itself; these calls only spare it the wait."""

    def submit(self, action_id: str) -> None:
        """The job has been queued."""

    def interrupt(self, action_id: str) -> None:
        """The job has been asked to stop."""


@dataclass
class Context:
    settings: Settings
    jobs: Jobs
    dispatcher: Dispatcher
    changes: Changes
    crews: list[str]
    draining: bool = False
    #: Says why a node cannot take work, if it cannot, without waiting for an outage to end.
    node_trouble: Callable[[], Awaitable[str | None]] | None = None

    def require_room(self, crew_id: str, action_id: str | None) -> None:
        """Refuse a new job while its crew's queue is full. A request that is sent again still gets its job."""
        states, most = self.jobs.states, self.settings.max_queued_jobs
        if states.has_queued(crew_id, most) and not (action_id and states.crew_of("action_id", action_id)):
            detail = (
                f"crew {crew_id!r} has {most} jobs queued, so this one was not stored; send it again later, "
                "or raise AIP_CREWAI_MAX_QUEUED_JOBS"
            )
            raise Refused(429, detail, {"Retry-After": "5"})


CONTEXT = web.AppKey("context", Context)
