"""The schedules."""

from __future__ import annotations

from aiohttp import web

from crewledger.flows.model.principal import ANY_ROLE
from crewledger.flows.service.job_service import JobService
from crewledger.flows.store.schedules import SchedulesPage
from crewledger.server.http.access import ask
from crewledger.server.http.routing import Routes

routes = Routes()


@routes.get("/schedules", roles=ANY_ROLE, response=SchedulesPage)
async def list_schedules(request: web.Request) -> SchedulesPage:
    """Each schedule, with its last run and the time of its next."""
    return await ask(request, JobService.schedules)
