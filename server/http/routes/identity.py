"""What a token may do."""

from __future__ import annotations

from aiohttp import web

from crewledger.flows.model.principal import ANY_ROLE, Principal
from crewledger.server.http.access import principal
from crewledger.server.http.routing import Routes

routes = Routes()


@routes.get("/whoami", roles=ANY_ROLE, response=Principal)
async def whoami(request: web.Request) -> Principal:
    """The name, roles and crews of the token."""
    return principal(request)
