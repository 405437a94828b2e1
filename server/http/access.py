"""Who a request comes from, and whether that principal may make it."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from aiohttp import web

from crewledger.flows.model.principal import ANONYMOUS, BEARER, Principal, Role
from crewledger.flows.service.access.rules import require_own, require_role
from crewledger.flows.service.job_service import JobService
from crewledger.flows.store.tokens import PREFIX
from crewledger.server.http.context import CONTEXT
from crewledger.server.http.messages import Refused

P = ParamSpec("P")
R = TypeVar("R")
_PRINCIPAL = web.RequestKey("principal", Principal)


def principal(request: web.Request) -> Principal:
    return request[_PRINCIPAL]


async def authenticate(request: web.Request) -> Principal:
    context = request.app[CONTEXT]
    expected = context.settings.token
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    given = value.strip().encode(errors="surrogateescape") if scheme.lower() == "bearer" else b""
    # Comparing hashes hides the token's length as well.
    if expected and hmac.compare_digest(hashlib.sha256(given).digest(), hashlib.sha256(expected).digest()):
        return BEARER
    if given.startswith(PREFIX.encode()):
        if holder := await asyncio.to_thread(context.jobs.tokens.holder, given):
            return holder
    elif expected is None:
        return ANONYMOUS
    raise Refused(401, "a valid bearer token is required", {"WWW-Authenticate": "Bearer"})


async def authorize(request: web.Request, roles: Sequence[Role], *, all_crews: bool) -> Principal:
    who = request[_PRINCIPAL] = await authenticate(request)
    # Every command checks these again. Here they refuse a request before its body is read.
    require_role(who, roles, all_crews=all_crews)
    if who.crews is not None:
        # A signal's name is the one part of a path that belongs to no crew.
        ids = {kind: value for kind, value in request.match_info.items() if kind != "name"}
        await asyncio.to_thread(require_own, request.app[CONTEXT].jobs, who, **ids)
    return who


async def ask(
    request: web.Request,
    command: Callable[Concatenate[JobService, Principal, P], R],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> R:
    """Give a command of `JobService` as the request's principal, off the event loop."""
    return await asyncio.to_thread(command, request.app[CONTEXT].service, principal(request), *args, **kwargs)
