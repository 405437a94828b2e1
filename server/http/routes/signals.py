"""Sending a signal to a job."""

from __future__ import annotations

from typing import Any

from aiohttp import web
from pydantic import RootModel

from crewledger.flows.model.principal import CALLERS_AND_OPERATORS
from crewledger.flows.model.views import Job
from crewledger.flows.service.job_service import JobService
from crewledger.server.http.access import ask
from crewledger.server.http.context import CONTEXT
from crewledger.server.http.routing import Routes

routes = Routes()


class SignalBody(RootModel[Any]):
    """Any JSON value. The job's `wait_for` returns it."""


@routes.post(
    "/jobs/{action_id}/signals/{name}",
    "/runs/{action_id}/signals/{name}",
    roles=CALLERS_AND_OPERATORS,
    body=SignalBody,
    response=Job,
    headers={"Idempotency-Key": "Names the signal, so that it counts once however often it is sent."},
)
async def signal_job(request: web.Request, body: SignalBody) -> Job:
    """Send a signal, which is kept until the job asks for it."""
    context, path = request.app[CONTEXT], request.match_info
    signal_id = request.headers.get("Idempotency-Key")
    job = await ask(request, JobService.signal, path["action_id"], path["name"], body.root, signal_id)
    context.changes.notify(job.action_id)
    # A held job is executing again, and needs a slot.
    if job.phase in ("queued", "executing"):
        context.dispatcher.submit(job.action_id)
    return job.view()
