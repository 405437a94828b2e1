"""A timeline in parts, for a reader who follows a long job."""

from __future__ import annotations

from aiohttp import web
from pydantic import Field

from crewledger.flows.model.principal import ANY_ROLE, OPERATORS
from crewledger.flows.model.views import Job
from crewledger.flows.service.job_service import JobService
from crewledger.flows.service.reports.outline import Outline
from crewledger.flows.service.reports.timeline import TimelineEntry
from crewledger.server.http.access import ask
from crewledger.server.http.messages import Query
from crewledger.server.http.routing import Routes

routes = Routes()


class OutlineQuery(Query):
    cursor: str = Field("", pattern=r"^[0-9a-f.]*$")


class EntryQuery(Query):
    id: int


@routes.get("/jobs/{action_id}/brief", roles=ANY_ROLE, query=Query, response=Job)
async def get_brief(request: web.Request, query: Query) -> Job:
    """One job without its output, which may be large."""
    return (await ask(request, JobService.brief, request.match_info["action_id"])).view()


@routes.get("/jobs/{action_id}/outline", roles=OPERATORS, query=OutlineQuery, response=Outline)
async def get_outline(request: web.Request, query: OutlineQuery) -> Outline:
    """The rows of a job's timeline without arguments or results. With a cursor, only the pages that have changed."""
    return await ask(request, JobService.outline, request.match_info["action_id"], query.cursor)


@routes.get("/jobs/{action_id}/timeline/entry", roles=OPERATORS, query=EntryQuery, response=TimelineEntry)
async def get_timeline_entry(request: web.Request, query: EntryQuery) -> TimelineEntry:
    """One row of a job's timeline, with its arguments, result and exception text."""
    return await ask(request, JobService.timeline_entry, request.match_info["action_id"], query.id)
