"""The audit trail."""

from __future__ import annotations

import asyncio

from aiohttp import web
from pydantic import Field

from crewledger.flows.service.access.audit_trail import AuditPage, trail
from crewledger.server.http.access import principal
from crewledger.server.http.context import CONTEXT
from crewledger.server.http.messages import Query
from crewledger.server.http.routing import OPERATORS, Routes

routes = Routes()


class AuditQuery(Query):
    action_id: str | None = None
    cursor: str | None = Field(None, pattern=r"^[\w-]*$")
    limit: int = Field(50, ge=1, le=1000)


@routes.get("/audit", roles=OPERATORS, query=AuditQuery, response=AuditPage)
async def list_audit(request: web.Request, query: AuditQuery) -> AuditPage:
    """Who did what, newest first."""
    return await asyncio.to_thread(trail, request.app[CONTEXT].jobs, crews=principal(request).crews, **dict(query))
