"""Reading and steering the jobs that exist."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from aiohttp import web
from pydantic import BaseModel, Field

from crewledger.flows.model.errors import UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.model.phases import Phase, Status
from crewledger.flows.model.request import MAX_NOTE_LENGTH
from crewledger.flows.model.views import Job, JobsPage
from crewledger.flows.service.feedback import give_feedback
from crewledger.flows.service.listings import jobs_page
from crewledger.flows.service.timeline import TimelineEntry, flow_state, timeline
from crewledger.server.http.access import principal, require_own_operation
from crewledger.server.http.context import CONTEXT, Context
from crewledger.server.http.messages import Body, Query, Refused, reply
from crewledger.server.http.routes.start import STOP_SECONDS, Id
from crewledger.server.http.routing import ANY_ROLE, OPERATORS, STEERERS, Routes

routes = Routes()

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
    reason: str | None = Field(None, max_length=MAX_NOTE_LENGTH)


class FeedbackBody(Body):
    request_id: Id
    feedback: str


class ForkBody(Body):
    action_id: Id | None = None
    from_step: Id | None = None


class Timeline(BaseModel):
    action_id: str
    timeline: list[TimelineEntry]


class StoredState(JobState):
    #: The state of the user's Flow; null for a crew.
    flow_state: Any = None


class StillStopping(Job):
    detail: str


class Archived(BaseModel):
    archived: bool = True
    action_id: str


@routes.get("/jobs", "/runs", roles=ANY_ROLE, query=JobsQuery, response=JobsPage)
async def list_jobs(request: web.Request, query: JobsQuery) -> JobsPage:
    """Jobs, newest first, without their outputs."""
    return await asyncio.to_thread(jobs_page, request.app[CONTEXT].jobs, crews=principal(request).crews, **dict(query))


@routes.get("/jobs/{action_id}", "/runs/{action_id}", roles=ANY_ROLE, response=Job)
async def get_job(request: web.Request) -> Job:
    """One job."""
    return (await _job(request)).view()


@routes.get("/jobs/{action_id}/timeline", "/runs/{action_id}/timeline", roles=OPERATORS, response=Timeline)
async def get_timeline(request: web.Request) -> Timeline:
    """A job's steps and calls, with their arguments and exception text."""
    job = await _job(request)
    entries = await asyncio.to_thread(lambda: timeline(request.app[CONTEXT].jobs.records(job)))
    return Timeline(action_id=job.action_id, timeline=entries)


@routes.get("/flows/{state_id}", roles=STEERERS, response=StoredState)
async def get_flow_state(request: web.Request) -> StoredState:
    """The stored state of a job's Flow."""
    jobs = request.app[CONTEXT].jobs
    job = await asyncio.to_thread(jobs.states.by_state_id, request.match_info["state_id"])
    return StoredState(**dict(job), flow_state=await asyncio.to_thread(lambda: flow_state(jobs.records(job))))


@routes.post(
    "/jobs/{action_id}/cancel",
    "/runs/{action_id}/cancel",
    roles=STEERERS,
    body=CancelBody,
    response=Job,
    other_responses={504: StillStopping},
)
async def cancel_job(request: web.Request, body: CancelBody) -> web.Response:
    """Stop a job. Any 2xx tells the gateway that the work has stopped, so none is sent before it has."""
    context = request.app[CONTEXT]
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
    elif job.uncertain_outcome and await asyncio.to_thread(context.jobs.may_still_act, job):
        detail = "no new call can begin, but a node that has fallen silent may still be running a tool; ask again"
    else:
        return reply(job.view())
    return reply(StillStopping(**dict(job.view()), detail=detail), 504)


@routes.post("/jobs/{action_id}/resume", "/runs/{action_id}/resume", roles=STEERERS, body=Body, response=Job)
async def resume_job(request: web.Request, body: Body) -> Job:
    """Go on with a failed job."""
    context = request.app[CONTEXT]
    return _queued(context, await asyncio.to_thread(context.jobs.resume, (await _runnable(request)).action_id))


@routes.post("/jobs/{action_id}/fork", "/runs/{action_id}/fork", roles=STEERERS, body=ForkBody, response=Job)
async def fork_job(request: web.Request, body: ForkBody) -> Job:
    """Start a new lineage that keeps a job's work before a step, or all of it."""
    context = request.app[CONTEXT]
    source = await _runnable(request)
    await asyncio.to_thread(context.require_room, source.crew_id, body.action_id)
    return _queued(
        context, await asyncio.to_thread(context.jobs.fork, source.action_id, body.action_id, body.from_step)
    )


@routes.post(
    "/jobs/{action_id}/feedback", "/runs/{action_id}/feedback", roles=STEERERS, body=FeedbackBody, response=Job
)
async def answer_job(request: web.Request, body: FeedbackBody) -> Job:
    """Answer a question in a job's `waiting_for`."""
    context = request.app[CONTEXT]
    action_id = (await _runnable(request)).action_id
    job = await asyncio.to_thread(give_feedback, context.jobs, action_id, body.request_id, body.feedback)
    context.changes.notify(action_id)
    if job.phase == "executing":
        context.dispatcher.submit(action_id)
    return _queued(context, job)


@routes.delete(
    "/jobs/{action_id}",
    "/runs/{action_id}",
    roles=OPERATORS,
    response=Archived,
    headers={"X-AIP-Archive-Confirmation": "Required. The action id once more."},
)
async def archive_job(request: web.Request) -> Archived:
    """Delete a finished job. Its action id never runs again."""
    action_id = request.match_info["action_id"]
    if request.headers.get("X-AIP-Archive-Confirmation") != action_id:
        raise Refused(428, "archiving needs the header X-AIP-Archive-Confirmation, with the action id as its value")
    await asyncio.to_thread(request.app[CONTEXT].jobs.states.archive, action_id)
    return Archived(action_id=action_id)


async def _job(request: web.Request) -> JobState:
    return await asyncio.to_thread(request.app[CONTEXT].jobs.states.get, request.match_info["action_id"])


async def _runnable(request: web.Request) -> JobState:
    context = request.app[CONTEXT]
    job = await asyncio.to_thread(context.jobs.states.get, request.match_info["action_id"], to_continue=True)
    if job.crew_id not in context.crews:
        raise Refused(409, f"the crew {job.crew_id!r} of this job is not in this server's registry")
    if job.operation not in context.settings.allowed_operations:
        raise Refused(403, f"the operation {job.operation} is off; AIP_CREWAI_ALLOWED_OPERATIONS turns it on")
    require_own_operation(principal(request), job.operation)
    return job


def _queued(context: Context, job: JobState) -> Job:
    if job.phase == "queued":
        context.dispatcher.submit(job.action_id)
    return job.view()
