"""Who a request comes from, and whether that principal may make it."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from aiohttp import web

from crewledger.flows.model.errors import UnknownId
from crewledger.flows.model.principal import ANONYMOUS, BEARER, Principal, Role
from crewledger.flows.model.request import Request
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.store.tokens import PREFIX
from crewledger.server.http.context import CONTEXT
from crewledger.server.http.messages import Refused

_PRINCIPAL = web.RequestKey("principal", Principal)

#: Every path parameter of a route that needs a token, and how to find the crew of what it names.
OWNED_BY_A_CREW: dict[str, tuple[str, Callable[[Jobs, str], str | None]]] = {
    "action_id": ("job", lambda jobs, action_id: jobs.states.crew_of("action_id", action_id)),
    "state_id": ("Flow state", lambda jobs, state_id: jobs.states.crew_of("state_id", state_id)),
    "receipt_id": ("receipt", lambda jobs, receipt_id: jobs.ledger.get(receipt_id).crew_id),
    "approval_id": ("approval", lambda jobs, approval_id: jobs.ledger.approvals.get(approval_id).crew_id),
}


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
    if set(roles).isdisjoint(who.roles):
        raise Refused(403, f"this needs the {' or '.join(roles)} role, which {who.name!r} does not hold")
    if who.crews is not None:
        if all_crews:
            raise Refused(403, f"this concerns every crew, and {who.name!r} is limited to some")
        await asyncio.to_thread(_require_own_crew, request.app[CONTEXT].jobs, who, request.match_info)
    return who


def _require_own_crew(jobs: Jobs, who: Principal, path: Mapping[str, str]) -> None:
    """What belongs to another crew is answered exactly as what does not exist."""
    for parameter, value in path.items():
        what, look_up = OWNED_BY_A_CREW[parameter]
        with suppress(LookupError):
            if who.reaches(look_up(jobs, value)):
                continue
        raise UnknownId(f"no {what} has the id {value[:300]!r}")


def require_own_operation(who: Principal, operation: str) -> None:
    if who.crews is not None and operation == "train":
        raise Refused(403, f"train writes artifacts that any crew may follow, and {who.name!r} is limited to some")


def require_own_states(jobs: Jobs, who: Principal, wanted: Request) -> None:
    """A Flow loads the state that its input `id` names, and Flows under `@persist` share one file by default."""
    for inputs in wanted.input["inputs"] if wanted.operation == "batch_run" else [wanted.input]:
        state_id = str(inputs.get("id", ""))
        if (owner := jobs.states.crew_of("state_id", state_id)) and not who.reaches(owner):
            raise UnknownId(f"no Flow state has the id {state_id[:300]!r}")
