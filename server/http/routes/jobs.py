"""Reading and steering the jobs that exist."""

from __future__ import annotations

from functools import partial
from typing import Any

from aiohttp import web
from pydantic import BaseModel, Field

from crewledger.flows.model.errors import UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.model.job_filter import JobFilter
from crewledger.flows.model.principal import ANY_ROLE, CALLERS_AND_OPERATORS, OPERATORS
from crewledger.flows.model.request import MAX_NOTE_LENGTH
from crewledger.flows.model.views import Job, JobInput, JobsPage
from crewledger.flows.service.commands.running import NotYetStopped
from crewledger.flows.service.job_service import JobService
from crewledger.flows.service.reports.timeline import TimelineEntry
from crewledger.receipts.support.procedure import drive_async
from crewledger.server.http.access import ask, principal
from crewledger.server.http.context import CONTEXT
from crewledger.server.http.messages import Body, Refused, reply
from crewledger.server.http.routes.start import STOP_SECONDS, Id
from crewledger.server.http.routing import Routes

routes = Routes()

_PLAIN = r"^[^\x00]*$"


class JobsQuery(JobFilter):
    cursor: str | None = Field(None, pattern=_PLAIN)
    #: The last job of the previous page, by either id, in place of a cursor.
    before: Id | None = None
    limit: int = Field(50, ge=1, le=1000)


class ResumeBody(Body):
    accept_changes: bool = Field(False, strict=True)


class CancelBody(Body):
    crew_id: Id
    action_id: Id
    reason: str | None = Field(None, max_length=MAX_NOTE_LENGTH)


class FeedbackBody(Body):
    request_id: Id
    feedback: str | None = None
    #: One of the question's `options`. With it, `feedback` is a comment, and may be left out.
    option: str | None = None


class ForkBody(Body):
    action_id: Id | None = None
    from_step: Id | None = None
    #: The `id` of a row of the timeline, in place of `from_step`.
    from_row: int | None = None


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
    return await ask(request, JobService.jobs, **dict(query))


@routes.get("/jobs/{action_id}", "/runs/{action_id}", roles=ANY_ROLE, response=Job)
async def get_job(request: web.Request) -> Job:
    """One job."""
    return (await _job(request)).view()


@routes.get("/jobs/{action_id}/input", "/runs/{action_id}/input", roles=OPERATORS, response=JobInput)
async def get_input(request: web.Request) -> JobInput:
    """The input that a job was started with."""
    return await ask(request, JobService.input, request.match_info["action_id"])


@routes.get("/jobs/{action_id}/timeline", "/runs/{action_id}/timeline", roles=OPERATORS, response=Timeline)
async def get_timeline(request: web.Request) -> Timeline:
    """A job's steps and calls, with their arguments and exception text."""
    action_id = request.match_info["action_id"]
    return Timeline(action_id=action_id, timeline=await ask(request, JobService.timeline, action_id))


@routes.get("/flows/{state_id}", roles=CALLERS_AND_OPERATORS, response=StoredState)
async def get_flow_state(request: web.Request) -> StoredState:
    """The stored state of a job's Flow."""
    job, state = await ask(request, JobService.flow_state, request.match_info["state_id"])
    # The address may hold a secret.
    job.options = job.options.model_copy(update={"callback_url": None})
    return StoredState(**dict(job), flow_state=state)


@routes.post(
    "/jobs/{action_id}/cancel",
    "/runs/{action_id}/cancel",
    roles=CALLERS_AND_OPERATORS,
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
    with context.changes.watch(body.action_id) as watcher:
        interrupt = partial(context.dispatcher.interrupt, body.action_id)
        cancelling = context.service.cancel(
            principal(request),
            body.action_id,
            body.reason,
            seconds=STOP_SECONDS,
            wait=watcher.wait,
            on_requested=interrupt,
        )
        try:
            return reply((await drive_async(cancelling)).view())
        except NotYetStopped as error:
            return reply(StillStopping(**dict(error.job), detail=str(error)), 504)


@routes.post(
    "/jobs/{action_id}/resume", "/runs/{action_id}/resume", roles=CALLERS_AND_OPERATORS, body=ResumeBody, response=Job
)
async def resume_job(request: web.Request, body: ResumeBody) -> Job:
    """Go on with a failed job."""
    job = await ask(request, JobService.resume, request.match_info["action_id"], accept_changes=body.accept_changes)
    return request.app[CONTEXT].dispatch_if_queued(job).view()


@routes.post(
    "/jobs/{action_id}/fork", "/runs/{action_id}/fork", roles=CALLERS_AND_OPERATORS, body=ForkBody, response=Job
)
async def fork_job(request: web.Request, body: ForkBody) -> Job:
    """Start a new job that keeps a job's work before a step, or all of it."""
    job = await ask(request, JobService.fork, request.match_info["action_id"], **dict(body))
    return request.app[CONTEXT].dispatch_if_queued(job).view()


@routes.post(
    "/jobs/{action_id}/feedback",
    "/runs/{action_id}/feedback",
    roles=CALLERS_AND_OPERATORS,
    body=FeedbackBody,
    response=Job,
)
async def answer_job(request: web.Request, body: FeedbackBody) -> Job:
    """Answer a question in a job's `waiting_for`."""
    context = request.app[CONTEXT]
    action_id = request.match_info["action_id"]
    job = await ask(request, JobService.answer, action_id, body.feedback, body.request_id, body.option)
    context.changes.notify(job.action_id)
    # A held job is executing again, and needs a slot.
    if job.phase in ("queued", "executing"):
        context.dispatcher.submit(job.action_id)
    return job.view()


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
    await ask(request, JobService.archive, action_id)
    return Archived(action_id=action_id)


async def _job(request: web.Request) -> JobState:
    return await ask(request, JobService.get, request.match_info["action_id"])
