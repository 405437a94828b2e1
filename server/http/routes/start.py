"""Starting a job: blocking, streaming, or with `Prefer: respond-async`."""

from __future__ import annotations

import re
import time
from typing import Annotated, Any
from urllib.parse import quote

from aiohttp import web
from pydantic import BaseModel, Field, RootModel

from crewledger.flows.engine.scopes.control import GRACE_SECONDS
from crewledger.flows.model.headers import ACTION_ID_AS_KEY
from crewledger.flows.model.job import JobState
from crewledger.flows.model.operation_inputs import CONTROL_OPERATIONS, INPUTS
from crewledger.flows.model.principal import CALLERS, Principal
from crewledger.flows.model.request import MAX_ID_LENGTH, MAX_TIMEOUT_MS, Request
from crewledger.flows.model.start_options import StartOptions
from crewledger.flows.model.views import Job
from crewledger.flows.service.job_service import JobService
from crewledger.server.changes import Watcher
from crewledger.server.http.access import ask, principal
from crewledger.server.http.context import CONTEXT, Context
from crewledger.server.http.messages import Body, Refused, reply, validated
from crewledger.server.http.routes.events import first_unseen, stream_events
from crewledger.server.http.routing import Routes

routes = Routes()

DEFAULT_TIMEOUT_MS = 600_000
MAX_KEY_BYTES = 512
#: How long a request waits for work to stop: the grace of a tool in flight, and the killing of its worker.
STOP_SECONDS = GRACE_SECONDS + 3

Id = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)]


class StartBody(Body, StartOptions):
    crew_id: Id
    action_id: Id
    operation: str = Field("run", pattern=f"^({'|'.join([*INPUTS, *CONTROL_OPERATIONS])})$")
    input: dict[str, Any] = Field(default_factory=dict)
    #: Over an hour, or null for none, only with `Prefer: respond-async`.
    timeout_ms: int | None = Field(None, ge=1, le=MAX_TIMEOUT_MS)


class _BlockingLimits(BaseModel):
    timeout_ms: int | None = Field(None, le=3_600_000)


class Output(RootModel[dict[str, Any]]):
    """What the operation produced."""


class Failure(BaseModel):
    detail: str
    error_type: str | None = None
    uncertain_outcome: bool | None = None


_KEY = {"Idempotency-Key": "Required. Part of the request that the action id is bound to."}


@routes.post(
    "/jobs",
    "/runs",
    roles=CALLERS,
    body=StartBody,
    response=Output,
    other_responses={202: Job, 502: Failure, 504: Failure},
    headers=_KEY | {"Prefer": "With respond-async, the answer is 202 as soon as the job is stored."},
)
async def start_job(request: web.Request, body: StartBody) -> web.Response:
    """Start a job and wait for its output."""
    context = request.app[CONTEXT]
    respond_async = _prefers(request, "respond-async")
    wanted = _checked(request, body, respond_async=respond_async, stream=respond_async)
    with context.changes.watch(wanted.action_id) as watcher:
        job = await _admit(request, wanted)
        if not respond_async:
            return await _result(context, principal(request), job, watcher)
    location = f"{request.path}/{quote(job.action_id, safe='')}"
    return reply(job.view(), 202, {"Location": location, "Preference-Applied": "respond-async"})


@routes.post(
    "/jobs/stream",
    "/runs/stream",
    roles=CALLERS,
    body=StartBody,
    response=None,
    media_types=("text/event-stream",),
    headers=_KEY | {"Last-Event-ID": "The last event that an earlier stream of this job delivered."},
)
async def stream_job(request: web.Request, body: StartBody) -> web.StreamResponse:
    """Start a job and stream its events."""
    wanted = _checked(request, body, respond_async=False, stream=True)
    # A refusal must mean that nothing was started, so only a job that exists can be read from its middle.
    if cursor := first_unseen(request):
        await ask(request, JobService.get, wanted.action_id)
    return await stream_events(request, await _admit(request, wanted), cursor)


def _checked(request: web.Request, body: StartBody, *, respond_async: bool, stream: bool) -> Request:
    """The gateway contract's own checks, in its order. `JobService.admit` makes the rest."""
    key = request.headers.get("Idempotency-Key", "").encode(errors="surrogateescape").strip()
    if not respond_async:
        validated(_BlockingLimits, {"timeout_ms": body.timeout_ms}, "body")
    fields = dict(body)
    options = StartOptions.model_construct(**{name: fields.pop(name) for name in StartOptions.model_fields})
    wanted = Request(
        **fields,
        options=options,
        attended=not respond_async or _prefers(request, "attended"),
        idempotency_key="" if key == ACTION_ID_AS_KEY.encode() else key.decode("latin-1"),
        default_timeout_ms=None if respond_async and "timeout_ms" in body.model_fields_set else DEFAULT_TIMEOUT_MS,
        clock="executing" if respond_async else "wall",
        stream=stream,
        trace_context=_trace_context(request),
    )
    if request.path.startswith("/runs") and body.operation != "run":
        raise Refused(400, f"/runs takes only the run operation; send {body.operation} to /jobs")
    if body.operation in CONTROL_OPERATIONS:
        raise Refused(403, f"{body.operation} starts no job; it has a route of its own under /jobs/{{action_id}}")
    request.app[CONTEXT].service.offer.require_operation(body.operation)
    if not key:
        raise Refused(428, "the Idempotency-Key header is required")
    if len(key) > MAX_KEY_BYTES or min(key) < 0x20:
        raise Refused(400, f"the Idempotency-Key must be at most {MAX_KEY_BYTES} bytes, without control characters")
    validated(INPUTS[body.operation], body.input, "body", "input")
    return wanted


def _prefers(request: web.Request, preference: str) -> bool:
    return bool(re.search(rf"(^|,)\s*{preference}\s*($|[,;])", ",".join(request.headers.getall("Prefer", [])), re.I))


def _trace_context(request: web.Request) -> dict[str, str]:
    """The W3C says to ignore a header that cannot be read, and to keep at least 512 characters of one."""
    headers = {name: ",".join(request.headers.getall(name, [])) for name in ("traceparent", "tracestate")}
    return {name: value for name, value in headers.items() if re.fullmatch(r"[ -~]{1,512}", value)}


async def _admit(request: web.Request, wanted: Request) -> JobState:
    return request.app[CONTEXT].dispatch_if_queued(await ask(request, JobService.admit, wanted))


async def _result(context: Context, who: Principal, job: JobState, watcher: Watcher) -> web.Response:
    patience = time.monotonic() + (job.timeout_ms or DEFAULT_TIMEOUT_MS) / 1000 + STOP_SECONDS
    while job.status == "running" and time.monotonic() < patience:
        await watcher.wait()
        job = await watcher.read(context.service.get, who, job.action_id)
    if job.status == "completed":
        return reply(job.output)
    if job.status == "cancelled":
        raise Refused(409, f"job {job.action_id!r} was cancelled")
    if job.error is None:
        raise Refused(504, f"job {job.action_id!r} is still {job.phase}; read its status for the outcome")
    body = {"detail": job.error.message, "error_type": job.error.type, "uncertain_outcome": job.uncertain_outcome}
    return reply(body, 504 if job.timed_out else 502)
