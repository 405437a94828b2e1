"""For those who run the server: its metrics, its OpenAPI document, backups, pruning, inspecting and erasing."""

from __future__ import annotations

import asyncio

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import Field

from crewledger.flows.model.principal import ANY_ROLE, OPERATORS
from crewledger.flows.service.job_service import JobService
from crewledger.flows.service.maintenance.retention import Erased, Pruned
from crewledger.flows.service.reports.inspection import Inspection
from crewledger.server.http.access import ask
from crewledger.server.http.context import CONTEXT
from crewledger.server.http.messages import Body, reply
from crewledger.server.http.metrics import StoreCollector
from crewledger.server.http.openapi import document
from crewledger.server.http.routing import ROUTES, Routes
from crewledger.server.settings.fields import MAX_RETENTION_DAYS

routes = Routes()


class PruneBody(Body):
    #: The server's own period, if none is given.
    retention_days: float | None = Field(None, ge=0, le=MAX_RETENTION_DAYS)


@routes.get("/metrics", roles=ANY_ROLE, all_crews=True, response=None, media_types=("text/plain",))
async def get_metrics(request: web.Request) -> web.Response:
    """Metrics in Prometheus's text format."""
    context = request.app[CONTEXT]
    body = await asyncio.to_thread(generate_latest, StoreCollector(context.jobs, context.crews))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


@routes.get("/openapi.json", roles=ANY_ROLE, response=None)
async def get_openapi(request: web.Request) -> web.Response:
    """This document."""
    return reply(await asyncio.to_thread(document, request.app[ROUTES]))


@routes.post("/jobs/{action_id}/erase", "/runs/{action_id}/erase", roles=OPERATORS, body=Body, response=Erased)
async def erase_job(request: web.Request, body: Body) -> Erased:
    """Remove the content of a finished job and of its forks for good. Ids and hashes stay."""
    return await ask(request, JobService.erase, request.match_info["action_id"])


@routes.get("/jobs/{action_id}/inspection", "/runs/{action_id}/inspection", roles=OPERATORS, response=Inspection)
async def get_inspection(request: web.Request) -> Inspection:
    """A job with its Flow state, its timeline and its receipts."""
    job = await ask(request, JobService.get, request.match_info["action_id"])
    return await ask(request, JobService.inspect, job)


@routes.post("/prune", roles=OPERATORS, all_crews=True, body=PruneBody, response=Pruned)
async def prune_jobs(request: web.Request, body: PruneBody) -> Pruned:
    """Take the content out of the jobs that ended longer ago than the retention period."""
    context = request.app[CONTEXT]
    days = context.settings.retention_days if body.retention_days is None else body.retention_days
    return await ask(request, JobService.prune, days)


@routes.post("/backup", roles=OPERATORS, all_crews=True, body=Body, response=None, media_types=("application/x-tar",))
async def download_backup(request: web.Request, body: Body) -> web.Response:
    """A backup of both databases, as a tar archive."""
    archive = await ask(request, JobService.back_up, request.app[CONTEXT].settings.state_dir)
    return web.Response(body=archive, content_type="application/x-tar")
