"""Undoing a job's effects, and seeing which of them a fork would repeat."""

from __future__ import annotations

from aiohttp import web

from crewledger.flows.model.principal import OPERATORS
from crewledger.flows.model.views import Job
from crewledger.flows.service.forks import ForkPreview
from crewledger.flows.service.job_service import JobService
from crewledger.server.http.access import ask
from crewledger.server.http.context import CONTEXT
from crewledger.server.http.messages import Body, Query
from crewledger.server.http.routing import Routes

routes = Routes()


class UndoBody(Body):
    pass


class ForkQuery(Query):
    from_step: str | None = None
    from_row: int | None = None


@routes.post("/jobs/{action_id}/undo", roles=OPERATORS, body=UndoBody, response=Job)
async def undo_job(request: web.Request, body: UndoBody) -> Job:
    """Give up a failed job and have its effects undone, or try its failed undos again."""
    job = await ask(request, JobService.undo, request.match_info["action_id"])
    return request.app[CONTEXT].dispatch_if_queued(job).view()


@routes.get("/jobs/{action_id}/fork", roles=OPERATORS, query=ForkQuery, response=ForkPreview)
async def preview_fork(request: web.Request, query: ForkQuery) -> ForkPreview:
    """What a fork from this place would do to the world a second time."""
    return await ask(request, JobService.preview_fork, request.match_info["action_id"], **dict(query))
