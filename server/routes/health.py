"""Whether the server can take work."""

from __future__ import annotations

import asyncio

from aiohttp import web

from crewledger.flows.operations.inputs import CONTROL_OPERATIONS
from crewledger.server.context import CONTEXT
from crewledger.server.messages import reply

routes = web.RouteTableDef()


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    context = request.app[CONTEXT]
    await asyncio.to_thread(context.jobs.check)
    active = await asyncio.to_thread(context.jobs.states.in_phase, "executing", context.crews)
    body = {
        "status": "draining" if context.draining else "ready",
        "durable_journal": not context.settings.ephemeral,
        "crews": sorted(context.crews),
        "operations": sorted([*context.settings.allowed_operations, *CONTROL_OPERATIONS]),
        "active_runs": len(active),
    }
    return reply(body, 503 if context.draining else 200)
