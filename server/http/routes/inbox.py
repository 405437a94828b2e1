"""What waits for a person."""

from __future__ import annotations

from aiohttp import web
from pydantic import Field

from crewledger.flows.model.principal import ANY_ROLE
from crewledger.flows.service.commands.inbox import InboxPage
from crewledger.flows.service.job_service import JobService
from crewledger.flows.service.reports.inbox import Section
from crewledger.server.http.access import ask
from crewledger.server.http.messages import Query
from crewledger.server.http.routing import Routes

routes = Routes()


class InboxQuery(Query):
    section: Section | None = None
    action_id: str | None = None
    cursor: str | None = None
    limit: int = Field(25, ge=1, le=1000)


@routes.get("/inbox", roles=ANY_ROLE, query=InboxQuery, response=InboxPage)
async def get_inbox(request: web.Request, query: InboxQuery) -> InboxPage:
    """Approvals, questions, uncertain effects, stopped jobs and failed undos, most urgent first."""
    return await ask(request, JobService.inbox, **dict(query))
