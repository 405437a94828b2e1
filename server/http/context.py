"""What the routes work with."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from aiohttp import web

from crewledger.flows.model.crew_description import CrewDescription
from crewledger.flows.model.job import JobState
from crewledger.flows.service.access.rules import Offer
from crewledger.flows.service.job_service import JobService
from crewledger.flows.service.jobs import Jobs
from crewledger.server.changes import Changes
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
    #: Builds a crew to find its input names, once. None if that fails.
    describe: Callable[[str], Awaitable[CrewDescription | None]]
    draining: bool = False
    #: Says why a node cannot take work, if it cannot, without waiting for an outage to end.
    node_trouble: Callable[[], Awaitable[str | None]] | None = None

    @cached_property
    def service(self) -> JobService:
        settings = self.settings
        offer = Offer(
            self.crews,
            settings.allowed_operations,
            settings.allowed_eval_llms,
            settings.max_queued_jobs,
            webhook_hosts=settings.webhook_allowed_hosts,
        )
        return JobService(self.jobs, offer)

    def dispatch_if_queued(self, job: JobState) -> JobState:
        if job.phase == "queued":
            self.dispatcher.submit(job.action_id)
        return job


CONTEXT = web.AppKey("context", Context)
