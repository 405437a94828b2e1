"""The audit trail."""

from __future__ import annotations

import asyncio

from aiohttp import web
from pydantic import BaseModel, Field

from crewledger.flows.trail import AuditView, trail
from crewledger.server.access import principal
from crewledger.server.context import CONTEXT
from crewledger.server.messages import Query
from crewledger.server.routing import OPERATORS, Routes

routes = Routes()


class AuditQuery(Query):
    action_id: str | None = None
    cursor: str | None = Field(None, pattern=r"^[\w-]*$")
    limit: int = Field(50, ge=1, le=1000)


class AuditPage(BaseModel):
    entries: list[AuditView]
    next_cursor: str | None


@routes.get("/audit", roles=OPERATORS, query=AuditQuery, response=AuditPage)
async def list_audit(request: web.Request, query: AuditQuery) -> AuditPage:
    """Who did what, newest first."""
    page = await asyncio.to_thread(
        trail,
        request.app[CONTEXT].jobs,
        action_id=query.action_id,
        crews=principal(request).crews,
        before=query.cursor or None,
        limit=query.limit + 1,
    )
    shown = page[: query.limit]
    return AuditPage(entries=shown, next_cursor=shown[-1].entry_id if page != shown else None)
