"""Whether the server can take work."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from aiohttp import web
from pydantic import BaseModel

from crewledger.flows.model.operation_inputs import CONTROL_OPERATIONS
from crewledger.flows.model.principal import ANY_ROLE
from crewledger.flows.service.jobs import Jobs
from crewledger.receipts import StoreError
from crewledger.server.http.access import principal
from crewledger.server.http.context import CONTEXT
from crewledger.server.http.messages import reply
from crewledger.server.http.routing import Routes

routes = Routes()

# Writes that wait for an erase can hold all the other threads, and a server that misses its probe gets killed.
_probing = ThreadPoolExecutor(2, "crewledger-probe")


class Health(BaseModel):
    status: Literal["ready", "draining", "unavailable"]
    durable_journal: bool
    crews: list[str]
    operations: list[str]
    active_runs: int
    #: Why the server is unavailable.
    detail: str | None = None


@routes.get("/health", roles=ANY_ROLE, response=Health, other_responses={503: Health})
async def health(request: web.Request) -> web.Response:
    """Whether the server can take work, and for which crews."""
    context = request.app[CONTEXT]
    crews = sorted(filter(principal(request).reaches, context.crews))
    active, trouble = 0, await context.node_trouble() if context.node_trouble else None
    try:
        if not trouble:
            active = await asyncio.get_running_loop().run_in_executor(_probing, _probe, context.jobs, crews)
    except StoreError as error:
        trouble = str(error)
    body = Health(
        status="unavailable" if trouble else "draining" if context.draining else "ready",
        durable_journal=not context.settings.ephemeral,
        crews=crews,
        operations=sorted([*context.settings.allowed_operations, *CONTROL_OPERATIONS]),
        active_runs=active,
        detail=trouble,
    )
    return reply(body, 200 if body.status == "ready" else 503)


def _probe(jobs: Jobs, crews: list[str]) -> int:
    """Check the stores, and count the jobs that execute."""
    jobs.check()
    return len(jobs.states.in_phase("executing", crews)) if crews else 0
