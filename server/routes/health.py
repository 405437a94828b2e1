"""Whether the server can take work."""

from __future__ import annotations

import asyncio
from typing import Literal

from aiohttp import web
from pydantic import BaseModel

from crewledger.flows.operations.inputs import CONTROL_OPERATIONS
from crewledger.server.access import principal
from crewledger.server.context import CONTEXT
from crewledger.server.messages import reply
from crewledger.server.routing import ANY_ROLE, Routes

routes = Routes()


class Health(BaseModel):
    status: Literal["ready", "draining"]
    durable_journal: bool
    crews: list[str]
    operations: list[str]
    active_runs: int


@routes.get("/health", roles=ANY_ROLE, response=Health, other_responses={503: Health})
async def health(request: web.Request) -> web.Response:
    """Whether the server can take work, and for which crews."""
    context = request.app[CONTEXT]
    await asyncio.to_thread(context.jobs.check)
    crews = sorted(filter(principal(request).reaches, context.crews))
    active = await asyncio.to_thread(context.jobs.states.in_phase, "executing", crews) if crews else []
    body = Health(
        status="draining" if context.draining else "ready",
        durable_journal=not context.settings.ephemeral,
        crews=crews,
        operations=sorted([*context.settings.allowed_operations, *CONTROL_OPERATIONS]),
        active_runs=len(active),
    )
    return reply(body, 503 if context.draining else 200)
