"""The feed of all jobs' endings and waits, and the webhooks that have not arrived."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator

from aiohttp import web
from pydantic import Field, field_validator

from crewledger.flows.model.deliveries import MAX_FEED_LIMIT, DeliveriesPage, DeliveryStatus, FeedPage, Resent
from crewledger.flows.model.principal import ANY_ROLE, OPERATORS
from crewledger.flows.service.job_service import JobService
from crewledger.server.http.access import ask
from crewledger.server.http.context import CONTEXT
from crewledger.server.http.messages import Body, Query, validated
from crewledger.server.http.routes.events import KEEP_ALIVE, KEEP_ALIVE_SECONDS, send_stream, wants_stream
from crewledger.server.http.routes.start import Id
from crewledger.server.http.routing import Routes

routes = Routes()

_POLL_SECONDS = 0.1


class FeedQuery(Query):
    cursor: int = Field(0, ge=0)
    limit: int = Field(100, ge=1, le=MAX_FEED_LIMIT)

    @field_validator("cursor", mode="before")
    @classmethod
    def _empty_is_the_start(cls, cursor: object) -> object:
        return cursor or 0


class DeliveriesQuery(Query):
    status: DeliveryStatus | None = None
    action_id: Id | None = None
    cursor: str | None = Field(None, pattern=r"^[0-9]{0,18}$")
    limit: int = Field(50, ge=1, le=1000)


class ResendBody(Body):
    delivery_id: Id | None = None
    action_id: Id | None = None


@routes.get(
    "/events",
    roles=ANY_ROLE,
    query=FeedQuery,
    response=FeedPage,
    media_types=("application/json", "text/event-stream"),
    headers={"Last-Event-ID": "The last event that a stream delivered. It takes the place of the cursor."},
)
async def event_feed(request: web.Request, query: FeedQuery) -> FeedPage | web.StreamResponse:
    """Each job's endings and waits after the cursor: a page, or with `Accept: text/event-stream` an endless stream."""
    cursor, streaming = query.cursor, wants_stream(request)
    if streaming and (last := request.headers.get("Last-Event-ID")):
        cursor = validated(FeedQuery, {"cursor": last}, "header", "Last-Event-ID").cursor
    page = await ask(request, JobService.feed, cursor=cursor, limit=query.limit)
    return await send_stream(request, _follow(request, page, query.limit)) if streaming else page


async def _follow(request: web.Request, page: FeedPage, limit: int) -> AsyncIterator[bytes]:
    last_write = time.monotonic()
    while not request.app[CONTEXT].changes.closed:
        frames = (
            f"id: {each.sequence}\nevent: {each.type}\ndata: {each.model_dump_json()}\n\n" for each in page.events
        )
        if page.events or time.monotonic() - last_write > KEEP_ALIVE_SECONDS:
            last_write = time.monotonic()
            yield "".join(frames).encode() or KEEP_ALIVE
        await asyncio.sleep(0 if page.has_more else _POLL_SECONDS)
        page = await ask(request, JobService.feed, cursor=page.next_cursor, limit=limit)


@routes.get("/deliveries", roles=OPERATORS, query=DeliveriesQuery, response=DeliveriesPage)
async def list_deliveries(request: web.Request, query: DeliveriesQuery) -> DeliveriesPage:
    """The webhooks that have not arrived, newest first."""
    return await ask(request, JobService.deliveries, **dict(query))


@routes.post("/deliveries/resend", roles=OPERATORS, body=ResendBody, response=Resent)
async def resend_deliveries(request: web.Request, body: ResendBody) -> Resent:
    """Send one delivery now. Without its id, send all the failed ones again, or those of one job."""
    return await ask(request, JobService.resend, body.delivery_id, action_id=body.action_id)
