"""Figures for each crew over time."""

from __future__ import annotations

from aiohttp import web
from pydantic import Field

from crewledger.flows.model.principal import ANY_ROLE
from crewledger.flows.service.job_service import JobService
from crewledger.flows.service.reports.overview import MAX_HOURS, Overview
from crewledger.server.http.access import ask
from crewledger.server.http.messages import Query
from crewledger.server.http.routing import Routes

routes = Routes()


class OverviewQuery(Query):
    hours: int = Field(24, ge=1, le=MAX_HOURS)


@routes.get("/overview", roles=ANY_ROLE, query=OverviewQuery, response=Overview)
async def get_overview(request: web.Request, query: OverviewQuery) -> Overview:
    """Jobs, failures, time and cost for each crew, over the last hours."""
    return await ask(request, JobService.overview, query.hours)
