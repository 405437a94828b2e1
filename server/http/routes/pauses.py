"""The stop switch."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from aiohttp import web
from pydantic import BaseModel

from crewledger.flows.model.errors import UnknownId
from crewledger.flows.store.pauses import Pause
from crewledger.server.http.access import principal
from crewledger.server.http.context import CONTEXT
from crewledger.server.http.messages import Body, Query, Refused
from crewledger.server.http.routes.start import Id
from crewledger.server.http.routing import ANY_ROLE, OPERATORS, Routes

routes = Routes()


class PauseBody(Body):
    #: Every crew, if none is named.
    crew_id: Id | None = None


class PauseList(BaseModel):
    pauses: list[Pause]


@routes.get("/pauses", roles=ANY_ROLE, query=Query, response=PauseList)
async def list_pauses(request: web.Request, query: Query) -> PauseList:
    """The pauses in force."""
    pauses = await asyncio.to_thread(request.app[CONTEXT].jobs.pauses.in_force)
    return PauseList(pauses=[p for p in pauses if p.crew_id is None or principal(request).reaches(p.crew_id)])


@routes.post("/pause", roles=OPERATORS, body=PauseBody, response=PauseList)
async def pause(request: web.Request, body: PauseBody) -> PauseList:
    """Hold the queue of one crew or of all. Jobs are still admitted, and those that are executing go on."""
    if body.crew_id is not None and body.crew_id not in request.app[CONTEXT].crews:
        raise UnknownId(f"no crew has the id {body.crew_id!r}")
    return await _switch(request, body, request.app[CONTEXT].jobs.pauses.pause)


@routes.post("/unpause", roles=OPERATORS, body=PauseBody, response=PauseList)
async def unpause(request: web.Request, body: PauseBody) -> PauseList:
    """Lift one crew's own pause, or every pause."""
    return await _switch(request, body, request.app[CONTEXT].jobs.pauses.unpause)


async def _switch(request: web.Request, body: PauseBody, change: Callable[[str | None], None]) -> PauseList:
    if not (who := principal(request)).reaches(body.crew_id):
        if body.crew_id is None:
            raise Refused(403, f"{who.name!r} is limited to some crews; name one of them as crew_id")
        raise UnknownId(f"no crew has the id {body.crew_id!r}")
    await asyncio.to_thread(change, body.crew_id)
    return await list_pauses(request, Query())
