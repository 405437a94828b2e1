"""Who a request comes from, and whether that principal may make it."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
from collections.abc import Mapping, Sequence

from aiohttp import web

from crewledger.flows.errors import UnknownId
from crewledger.flows.jobs import Jobs
from crewledger.flows.principal import ANONYMOUS, BEARER, Principal, Role
from crewledger.server.context import CONTEXT
from crewledger.server.messages import Refused

_PRINCIPAL = web.RequestKey("principal", Principal)


def principal(request: web.Request) -> Principal:
    return request[_PRINCIPAL]


async def authenticate(request: web.Request) -> Principal:
    expected = request.app[CONTEXT].settings.token
    if expected is None:
        return ANONYMOUS
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    given = value.strip().encode(errors="surrogateescape") if scheme.lower() == "bearer" else b""
    # Comparing hashes hides the token's length as well.
    if hmac.compare_digest(hashlib.sha256(given).digest(), hashlib.sha256(expected).digest()):
        return BEARER
    raise Refused(401, "a valid bearer token is required", {"WWW-Authenticate": "Bearer"})


async def authorize(request: web.Request, roles: Sequence[Role], *, all_crews: bool) -> None:
    who = request[_PRINCIPAL] = await authenticate(request)
    if set(roles).isdisjoint(who.roles):
        raise Refused(403, f"this needs the {' or '.join(roles)} role, which {who.name!r} does not hold")
    if who.crews is None:
        return
    if all_crews:
        raise Refused(403, f"this concerns every crew, and {who.name!r} is limited to some")
    await asyncio.to_thread(_require_own_crew, request.app[CONTEXT].jobs, who, request.match_info)


def _require_own_crew(jobs: Jobs, who: Principal, path: Mapping[str, str]) -> None:
    """What belongs to another crew is answered exactly as what does not exist."""
    if "action_id" in path and not who.reaches(jobs.states.get(path["action_id"]).crew_id):
        raise UnknownId(f"no job has the id {path['action_id'][:300]!r}")
    if "state_id" in path and not who.reaches(jobs.states.by_state_id(path["state_id"]).crew_id):
        raise UnknownId(f"no Flow state has the id {path['state_id'][:300]!r}")
