"""Reading and steering the jobs that exist."""

from __future__ import annotations

import asyncio
import time

from aiohttp import web
from pydantic import Field

from crewledger.flows.errors import UnknownId
from crewledger.flows.job import JobState, Phase, Status
from crewledger.flows.timeline import flow_state, timeline
from crewledger.server.context import CONTEXT, Context
from crewledger.server.messages import Body, Query, Refused, read_body, read_query, reply
from crewledger.server.routes.start import STOP_SECONDS, Id

routes = web.RouteTableDef()

_PLAIN = r"^[^\x00]*$"


class JobsQuery(Query):
    status: Status | None = None
    phase: Phase | None = None
    crew_id: str | None = Field(None, pattern=_PLAIN)
    cursor: str | None = Field(None, pattern=_PLAIN)
    limit: int = Field(50, ge=1, le=1000)


class CancelBody(Body):
    crew_id: Id
    action_id: Id
    reason: str | None = Field(None, max_length=2048)


class ForkBody(Body):
    action_id: Id | None = None
    from_step: Id | None = None


@routes.get("/jobs")
async def list_jobs(request: web.Request) -> web.Response:
    query = read_query(request, JobsQuery)
    filters = query.model_dump(include={"status", "phase", "crew_id"})
    page = await asyncio.to_thread(
        request.app[CONTEXT].jobs.states.page, **filters, before=query.cursor, limit=query.limit + 1
    )
    shown = page[: query.limit]
    return reply({"jobs": [job.view() for job in shown], "next_cursor": shown[-1].id if page != shown else None})


@routes.get("/jobs/{action_id}")
@routes.get("/runs/{action_id}")
async def get_job(request: web.Request) -> web.Response:
    return reply((await _job(request)).view())


@routes.get("/jobs/{action_id}/timeline")
async def get_timeline(request: web.Request) -> web.Response:
    job = await _job(request)
    entries = await asyncio.to_thread(lambda: timeline(request.app[CONTEXT].jobs.records(job)))
    return reply({"action_id": job.action_id, "timeline": entries})


@routes.get("/flows/{state_id}")
async def get_flow_state(request: web.Request) -> web.Response:
    jobs = request.app[CONTEXT].jobs
    job = await asyncio.to_thread(jobs.states.by_state_id, request.match_info["state_id"])
    return reply({**dict(job), "flow_state": await asyncio.to_thread(lambda: flow_state(jobs.records(job)))})


@routes.post("/jobs/{action_id}/cancel")
@routes.post("/runs/{action_id}/cancel")
async def cancel_job(request: web.Request) -> web.Response:
    """Any 2xx tells the gateway that the work has stopped, so none is sent before it has."""
    context = request.app[CONTEXT]
    body = await read_body(request, CancelBody)
    if body.action_id != request.match_info["action_id"]:
        raise Refused(400, "the action_id of the body is not the one in the path")
    if (await _job(request)).crew_id != body.crew_id:
        raise UnknownId(f"crew {body.crew_id!r} has no job with the id {body.action_id!r}")
    patience = time.monotonic() + STOP_SECONDS
    with context.changes.watch(body.action_id) as watcher:
        job = await asyncio.to_thread(context.jobs.request_stop, body.action_id, "cancel", body.reason)
        context.dispatcher.interrupt(job.action_id)
        while job.status == "running" and time.monotonic() < patience:
            await watcher.wait()
            job = await _job(request)
    if job.status == "running":
        detail = "no new call can begin, but a tool is still running on a worker that other jobs share; ask again"
        return reply({**dict(job.view()), "detail": detail}, 504)
    return reply(job.view())


@routes.post("/jobs/{action_id}/resume")
@routes.post("/runs/{action_id}/resume")
async def resume_job(request: web.Request) -> web.Response:
    context = request.app[CONTEXT]
    await read_body(request, Body)
    return _queued(context, await asyncio.to_thread(context.jobs.resume, (await _runnable(request)).action_id))


@routes.post("/jobs/{action_id}/fork")
@routes.post("/runs/{action_id}/fork")
async def fork_job(request: web.Request) -> web.Response:
    context = request.app[CONTEXT]
    body = await read_body(request, ForkBody)
    source = await _runnable(request)
    return _queued(
        context, await asyncio.to_thread(context.jobs.fork, source.action_id, body.action_id, body.from_step)
    )


@routes.delete("/jobs/{action_id}")
async def archive_job(request: web.Request) -> web.Response:
    action_id = request.match_info["action_id"]
    if request.headers.get("X-AIP-Archive-Confirmation") != action_id:
        raise Refused(428, "archiving needs the header X-AIP-Archive-Confirmation, with the action id as its value")
    await asyncio.to_thread(request.app[CONTEXT].jobs.states.archive, action_id)
    return reply({"archived": True, "action_id": action_id})


async def _job(request: web.Request) -> JobState:
    return await asyncio.to_thread(request.app[CONTEXT].jobs.states.get, request.match_info["action_id"])


async def _runnable(request: web.Request) -> JobState:
    context = request.app[CONTEXT]
    job = await asyncio.to_thread(context.jobs.states.get, request.match_info["action_id"], to_continue=True)
    if job.crew_id not in context.crews:
        raise Refused(409, f"the crew {job.crew_id!r} of this job is not in this server's registry")
    if job.operation not in context.settings.allowed_operations:
        raise Refused(403, f"the operation {job.operation} is off; AIP_CREWAI_ALLOWED_OPERATIONS turns it on")
    return job


def _queued(context: Context, job: JobState) -> web.Response:
    if job.phase == "queued":
        context.dispatcher.submit(job.action_id)
    return reply(job.view())
