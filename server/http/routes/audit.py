"""The audit trail."""

from __future__ import annotations

from aiohttp import web
from pydantic import Field

from crewledger.flows.model.principal import OPERATORS
from crewledger.flows.service.access.audit_trail import AuditPage
from crewledger.flows.service.job_service import JobService
from crewledger.server.http.access import ask
from crewledger.server.http.messages import Query
from crewledger.server.http.routing import Routes

routes = Routes()


class AuditQuery(Query):
    action_id: str | None = None
    cursor: str | None = Field(None, pattern=r"^[\w-]*$")
    limit: int = Field(50, ge=1, le=1000)


@routes.get("/audit", roles=OPERATORS, query=AuditQuery, response=AuditPage)
async def list_audit(request: web.Request, query: AuditQuery) -> AuditPage:
    """Who did what, newest first."""
    return await ask(request, JobService.audit, **dict(query))
