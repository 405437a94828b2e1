"""The stop switch."""

from __future__ import annotations

from aiohttp import web

from crewledger.flows.api.operating import PauseList
from crewledger.flows.model.principal import ANY_ROLE, OPERATORS
from crewledger.flows.service.job_service import JobService
from crewledger.server.http.access import ask
from crewledger.server.http.messages import Body, Query
from crewledger.server.http.routes.start import Id
from crewledger.server.http.routing import Routes

routes = Routes()


class PauseBody(Body):
    #: Every crew, if none is named.
    crew_id: Id | None = None


@routes.get("/pauses", roles=ANY_ROLE, query=Query, response=PauseList)
async def list_pauses(request: web.Request, query: Query) -> PauseList:
    """The pauses in force."""
    return PauseList(pauses=await ask(request, JobService.pauses))


@routes.post("/pause", roles=OPERATORS, body=PauseBody, response=PauseList)
async def pause(request: web.Request, body: PauseBody) -> PauseList:
    """Hold the queue of one crew or of all. Jobs are still admitted, and those that are executing go on."""
    return PauseList(pauses=await ask(request, JobService.set_paused, body.crew_id, paused=True))


@routes.post("/unpause", roles=OPERATORS, body=PauseBody, response=PauseList)
async def unpause(request: web.Request, body: PauseBody) -> PauseList:
    """Lift one crew's own pause, or every pause."""
    return PauseList(pauses=await ask(request, JobService.set_paused, body.crew_id, paused=False))
