"""Resuming and cancelling many jobs at once."""

from __future__ import annotations

from aiohttp import web
from pydantic import Field

from crewledger.flows.model.principal import CALLERS_AND_OPERATORS
from crewledger.flows.model.request import MAX_NOTE_LENGTH
from crewledger.flows.service.commands.bulk import BulkReport, Selection
from crewledger.flows.service.job_service import JobService
from crewledger.server.http.access import ask
from crewledger.server.http.context import CONTEXT
from crewledger.server.http.routing import Routes

routes = Routes()


class CancelSelection(Selection):
    reason: str | None = Field(None, max_length=MAX_NOTE_LENGTH)


@routes.post("/jobs/resume", roles=CALLERS_AND_OPERATORS, body=Selection, response=BulkReport)
async def resume_jobs(request: web.Request, body: Selection) -> BulkReport:
    """Resume the jobs that match a filter or are listed, except any that needs a person to look at it."""
    report = await ask(request, JobService.resume_many, body)
    for job in () if report.dry_run else report.done:
        request.app[CONTEXT].dispatcher.submit(job.action_id)
    return report


@routes.post("/jobs/cancel", roles=CALLERS_AND_OPERATORS, body=CancelSelection, response=BulkReport)
async def cancel_jobs(request: web.Request, body: CancelSelection) -> BulkReport:
    """Cancel the jobs that match a filter or are listed. It does not wait for their work to stop."""
    report = await ask(request, JobService.cancel_many, body, body.reason)
    for job in () if report.dry_run else report.done:
        dispatcher = request.app[CONTEXT].dispatcher
        (dispatcher.submit if job.phase == "compensating" else dispatcher.interrupt)(job.action_id)
    return report
