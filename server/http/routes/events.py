"""A job's events, as a page of JSON or as a stream that follows the job to its end."""

from __future__ import annotations

import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import accumulate

from aiohttp import web
from pydantic import BaseModel

from crewledger.flows.api.following import JobEvent
from crewledger.flows.model import gateway_json
from crewledger.flows.model.errors import UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.model.phases import Status
from crewledger.flows.model.principal import ANY_ROLE, Principal
from crewledger.flows.service.job_service import JobService
from crewledger.flows.store.events import StoredEvent
from crewledger.receipts import StoreError
from crewledger.server.changes import Closing
from crewledger.server.http.access import ask, authenticate, principal
from crewledger.server.http.context import CONTEXT, Context
from crewledger.server.http.messages import Query, Refused, validated
from crewledger.server.http.routing import Routes

log = logging.getLogger("crewledger")
routes = Routes()

KEEP_ALIVE = b": keep-alive\n\n"
KEEP_ALIVE_SECONDS = 10
# These bound the memory of one reader, however far behind it is. A larger event is sent alone.
_EVENTS_AT_FIRST = 8
_EVENTS_AT_A_TIME = 64
_CHARACTERS_AT_A_TIME = 64 * 1024


class EventsQuery(Query):
    cursor: int = 0


class EventsPage(BaseModel):
    action_id: str
    cursor: int
    next_cursor: int
    status: Status
    events: list[JobEvent]


@routes.get(
    "/jobs/{action_id}/events",
    "/runs/{action_id}/events",
    roles=ANY_ROLE,
    query=EventsQuery,
    response=EventsPage,
    media_types=("application/json", "text/event-stream"),
    headers={"Last-Event-ID": "The last event that a stream delivered."},
)
async def job_events(request: web.Request, query: EventsQuery) -> web.StreamResponse:
    """A job's events from the cursor on: a page, or with `Accept: text/event-stream` a stream to the job's end."""
    streaming = wants_stream(request)
    cursor = first_unseen(request, query.cursor) if streaming else query.cursor
    job = await ask(request, JobService.brief, request.match_info["action_id"])
    if streaming:
        return await stream_events(request, job, cursor)
    _check_cursor(job, cursor)
    events = await ask(request, JobService.events, job, cursor, job.event_count - cursor)
    head = gateway_json.dumps(
        {"action_id": job.action_id, "cursor": cursor, "next_cursor": job.event_count, "status": job.status}
    )
    body = f'{head[:-1]},"events":[{",".join(event.to_json() for event in events)}]}}'
    return web.Response(text=body, content_type="application/json")


def wants_stream(request: web.Request) -> bool:
    return "text/event-stream" in request.headers.get("Accept", "").lower()


def first_unseen(request: web.Request, default: int = 0) -> int:
    if last := request.headers.get("Last-Event-ID"):
        return validated(EventsQuery, {"cursor": last}, "header", "Last-Event-ID").cursor + 1
    return default


def _check_cursor(job: JobState, cursor: int) -> None:
    if not 0 <= cursor <= job.event_count:
        raise Refused(416, f"the cursor must be from 0 to {job.event_count}, the number of events so far")


async def stream_events(request: web.Request, job: JobState, cursor: int) -> web.StreamResponse:
    _check_cursor(job, cursor)
    # A stream does not need the output, and a stalled reader would keep its copy alive.
    job.output = None
    return await send_stream(request, _follow(request.app[CONTEXT], principal(request), job, cursor))


async def send_stream(request: web.Request, stream: AsyncIterator[bytes]) -> web.StreamResponse:
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers)
    if request.method == "HEAD":
        return response
    await response.prepare(request)
    # Once the headers are sent, an error can only end the stream before its last event.
    with suppress(Closing, ConnectionError, Refused, UnknownId):
        try:
            async for frames in stream:
                # A stream can outlast its token.
                await authenticate(request)
                await response.write(frames)
        except StoreError as error:
            log.error("%s", error)
    return response


async def _follow(context: Context, who: Principal, job: JobState, cursor: int) -> AsyncIterator[bytes]:
    last_write, limit = time.monotonic(), _EVENTS_AT_FIRST
    with context.changes.watch(job.action_id, every_event=True) as watcher:
        while job.status == "running" or cursor < job.event_count:
            events, more = await watcher.read(_next_events, context, who, job, cursor, limit)
            # Events that did not fit are read again, so ask for few while they are large.
            limit = min(2 * len(events), _EVENTS_AT_A_TIME) if more else _EVENTS_AT_A_TIME
            if events:
                cursor, last_write = cursor + len(events), time.monotonic()
                yield "".join(map(_frame, events)).encode()
                if events[-1].terminal:
                    return
            at_end = job.status != "running" and (not more or cursor >= job.event_count)
            if at_end or time.monotonic() - last_write > KEEP_ALIVE_SECONDS:
                # The job may have been resumed, or archived.
                job = await watcher.read(context.service.brief, who, job.action_id)
            if time.monotonic() - last_write > KEEP_ALIVE_SECONDS:
                last_write = time.monotonic()
                yield KEEP_ALIVE
            if not more and job.status == "running":
                await watcher.wait()


def _next_events(
    context: Context, who: Principal, job: JobState, cursor: int, limit: int
) -> tuple[list[StoredEvent], bool]:
    """The events that fit one write, and whether others may be stored already."""
    found = context.service.events(who, job, cursor, limit)
    sizes = accumulate(len(event.data_json) for event in found)
    fitting = found[: max(1, sum(size <= _CHARACTERS_AT_A_TIME for size in sizes))]
    return fitting, len(fitting) < len(found) or len(found) == limit


def _frame(event: StoredEvent) -> str:
    return f"id: {event.sequence}\nevent: {event.name}\ndata: {event.to_json()}\n\n"
