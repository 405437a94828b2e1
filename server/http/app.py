"""The HTTP application: its routes, and the status that each refusal gets."""

from __future__ import annotations

import logging
import re
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from crewledger.flows.model.errors import Conflict, Forbidden, InvalidRequest, QueueFull, TooLarge, UnknownId
from crewledger.flows.model.headers import ERROR_HEADER
from crewledger.flows.model.views import receipt_view
from crewledger.flows.service.commands.webhooks import CursorPastEnd
from crewledger.receipts import (
    AlreadySettled,
    ApprovalConflict,
    IncompatibleStore,
    SelfApproval,
    StoreError,
    UnknownApproval,
    UnknownReceipt,
    UnstorableValue,
)
from crewledger.receipts.support.errors import StoreFull
from crewledger.server.changes import Closing
from crewledger.server.http.access import authenticate
from crewledger.server.http.amp_errors import amp_refusal, is_amp
from crewledger.server.http.connections import mark_busy
from crewledger.server.http.context import CONTEXT, Context
from crewledger.server.http.messages import MAX_BODY_BYTES, Refused, reply
from crewledger.server.http.routes import all_routes
from crewledger.server.http.routing import ROUTES

log = logging.getLogger("crewledger")

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_STATUS: dict[type[Exception], int] = {
    Forbidden: 403,
    SelfApproval: 403,
    UnknownId: 404,
    UnknownApproval: 404,
    UnknownReceipt: 404,
    Conflict: 409,
    ApprovalConflict: 409,
    AlreadySettled: 409,
    IncompatibleStore: 409,
    TooLarge: 413,
    CursorPastEnd: 416,
    InvalidRequest: 422,
    UnstorableValue: 422,
    StoreFull: 507,
    StoreError: 503,
}


def build_app(context: Context) -> web.Application:
    app = web.Application(
        middlewares=[mark_busy, _explain_refusals, _hide_unknown_paths], client_max_size=MAX_BODY_BYTES + 1
    )
    app[CONTEXT] = context
    app[ROUTES] = all_routes()
    # aiohttp would invite the body of an `Expect: 100-continue` request before the token has been checked.
    app.add_routes(
        web.route(route.method, _pattern(route.path), route.serve, expect_handler=_ignore_expect)
        for route in app[ROUTES]
    )
    return app


def _pattern(path: str) -> str:
    """aiohttp's plain placeholder matches no id that holds a brace."""
    return re.sub(r"\{(\w+)\}", r"{\1:[^/]+}", path)


async def _ignore_expect(_: web.Request) -> None:
    return None


@web.middleware
async def _hide_unknown_paths(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.match_info.http_exception:
        await authenticate(request)
    return await handler(request)


@web.middleware
async def _explain_refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        refusal = _as_refusal(request, error)
        if is_amp(request.path):
            return amp_refusal(refusal)
        about = {"receipt": receipt_view(error.receipt)} if isinstance(error, AlreadySettled) else {}
        return reply({"detail": refusal.detail, **about}, refusal.status, refusal.headers)


def _as_refusal(request: web.Request, error: Exception) -> Refused:
    match error:
        case Refused():
            return error
        case QueueFull():
            return Refused(429, str(error), {"Retry-After": "5"})
        case web.HTTPException():
            allow = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
            return Refused(error.status, f"{error.reason}: {request.method} {request.rel_url.raw_path[:200]!r}", allow)
        case HttpProcessingError() | web.RequestPayloadError() | ConnectionError():
            return Refused(400, "the request's body was cut short or badly framed")
        case Closing():
            return Refused(503, "the server is shutting down; the job is stored, so read its status after the restart")
    if status := next((_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS), None):
        if status >= 500:
            log.error("%s", error)
        return Refused(status, str(error), {ERROR_HEADER: type(error).__name__})
    log.error("%s %s met a fault in crewledger", request.method, request.match_info.route.resource, exc_info=error)
    return Refused(500, f"crewledger met a fault of its own ({type(error).__name__}); see the server's log")
