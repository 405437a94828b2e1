"""Live text for a streamed job, without changing what CrewAI does.

CrewAI's streaming code differs from its other code in tools, structured output, usage and errors, so it is never
switched on. The HTTP request is streamed underneath the provider's SDK, which is handed the reply in one piece.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any

import httpx
from crewai.hooks.dispatch import HookAborted
from openai._streaming import SSEDecoder

from crewledger.flows.engine.calls.models import ModelCall
from crewledger.flows.engine.failures import is_transient_status
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.features.streamed_replies import Json, Reply, ends_well, reply_for
from crewledger.flows.seams.patching import around
from crewledger.flows.seams.required.stream_ends import IncompleteStream, StreamEnd, stream_end
from crewledger.receipts.support.procedure import Procedure

#: The replies to these options hold parts that are not put together here.
_WHOLE_ONLY = ("stream", "logprobs", "audio", "background", "functions", "web_search_options")
_BODY_HEADERS = ("content-length", "content-type", "content-encoding", "transfer-encoding")
#: No SDK retries this status, which stands for a request that its sender gave up.
_HUNG_UP = 499

#: By URL and model, whether a stream has worked or has proved useless in this process.
_streams: dict[tuple[str, str], bool] = {}


def install() -> None:
    for client in (httpx.Client, httpx.AsyncClient):
        around(client, "send", _send)


def _send(
    scope: Scope, original: Callable[..., Any], client: Any, /, request: httpx.Request, **options: Any
) -> Procedure[httpx.Response]:
    send = partial(original, client, request, **options)
    if not isinstance(scope, ModelCall) or (kind := reply_for(request.url.path)) is None:
        return (yield send)  # type: ignore[no-any-return]
    end = stream_end.get(StreamEnd())
    end.reached = None
    if options.get("stream"):
        return _watched(end, (yield send))
    if (body := _streamable(scope, request)) is None:
        return (yield send)  # type: ignore[no-any-return]

    reading = _Reading(scope, request, body, kind())
    streamed = yield partial(original, client, reading.streamed_request(), **options | {"stream": True})
    try:
        yield partial(reading.read_async if isinstance(client, httpx.AsyncClient) else reading.read, streamed)
        response = reading.response(streamed)
    except HookAborted:
        return httpx.Response(_HUNG_UP, request=request)
    except httpx.TransportError:
        scope.start_over()
        raise
    if response is None:
        scope.start_over()
        response = yield send
        if reading.cannot_stream and response.is_success:
            _streams[reading.endpoint] = False
    return response


def _streamable(call: ModelCall, request: httpx.Request) -> Json | None:
    if not call.live:
        return None
    with suppress(httpx.RequestNotRead, ValueError, LookupError, TypeError, AttributeError):
        body: Json = json.loads(request.content)
        plain = not any(map(body.get, _WHOLE_ONLY)) and (body.get("n") or 1) == 1
        # A hook may ask some other model in the middle of this call.
        if plain and call.model.endswith(body["model"]) and _streams.get((str(request.url), body["model"]), True):
            return body
    return None


class _Reading:
    """One request, sent as a stream."""

    def __init__(self, call: ModelCall, request: httpx.Request, body: Json, reply: Reply) -> None:
        self.endpoint = (str(request.url), body["model"])
        self.cannot_stream = False
        self._call, self._request, self._body, self._reply = call, request, body, reply
        self._began = False
        # Without a stream, the timeout for reading is one for the whole answer.
        self._deadline = time.monotonic() + (request.extensions.get("timeout", {}).get("read") or inf)

    def streamed_request(self) -> httpx.Request:
        request, content = self._request, json.dumps(self._body | self._reply.asks).encode()
        headers = [pair for pair in request.headers.raw if pair[0].lower() != b"content-length"]
        return httpx.Request("POST", request.url, headers=headers, content=content, extensions=request.extensions)

    def read(self, response: httpx.Response) -> None:
        try:
            if not _is_stream(response):
                response.read()
                return
            for event in SSEDecoder().iter_bytes(response.iter_bytes()):
                if not self._take(event.data):
                    return
        finally:
            response.close()

    async def read_async(self, response: httpx.Response) -> None:
        try:
            if not _is_stream(response):
                await response.aread()
                return
            async for event in SSEDecoder().aiter_bytes(response.aiter_bytes()):
                if not self._take(event.data):
                    return
        finally:
            await response.aclose()

    def response(self, streamed: httpx.Response) -> httpx.Response | None:
        """What the request would have got without a stream, or None if only sending it that way can tell."""
        reply = self._reply
        if not _is_stream(streamed):
            return None if self._refused(streamed) else streamed
        if self._began and not reply.ended and not self.cannot_stream:
            raise httpx.RemoteProtocolError("the model's stream ended before its answer did", request=self._request)
        body = None
        if reply.status != httpx.codes.OK:
            body = reply.body
            self._call.start_over()
        elif reply.ended and not self.cannot_stream:
            with suppress(LookupError, TypeError, AttributeError, ValueError):
                body = reply.whole()
                _streams[self.endpoint] = True
        if body is None:
            self.cannot_stream = not _streams.get(self.endpoint)
            return None
        headers = [pair for pair in streamed.headers.raw if pair[0].lower().decode() not in _BODY_HEADERS]
        headers.append((b"content-type", b"application/json"))
        whole = httpx.Response(reply.status, headers=headers, content=json.dumps(body).encode(), request=self._request)
        whole.elapsed = streamed.elapsed
        return whole

    def _take(self, data: str) -> bool:
        """False once there is no use in reading on."""
        if time.monotonic() > self._deadline:
            raise httpx.ReadTimeout("The read operation timed out", request=self._request)
        if data == "[DONE]":
            self._reply.ended = True
        elif data:
            self._began = True
            try:
                text = self._reply.add(json.loads(data))
            except (LookupError, TypeError, AttributeError, ValueError):
                self.cannot_stream = True
                return False
            self._call.stream(text)
        return self._reply.status == httpx.codes.OK

    def _refused(self, response: httpx.Response) -> bool:
        """Whether a reply that is no stream may be the fault of asking for one."""
        if response.is_success:
            self.cannot_stream = not response.content.lstrip().startswith(b"{")
            return self.cannot_stream
        self.cannot_stream = bool(re.search(rb"(?i)\bstream", response.content))
        return self.cannot_stream or not (is_transient_status(response.status_code) or _streams.get(self.endpoint))


def _is_stream(response: httpx.Response) -> bool:
    return response.is_success and "text/event-stream" in response.headers.get("content-type", "")


def _watched(end: StreamEnd, response: httpx.Response) -> httpx.Response:
    """A stream that the model's class reads for itself raises if it runs out before its answer, or has failed."""
    if not _is_stream(response):
        return response
    end.reached, failed, unfinished_line = False, False, b""
    read, read_async = response.iter_bytes, response.aiter_bytes

    def look(data: bytes) -> bytes:
        nonlocal failed, unfinished_line
        *lines, unfinished_line = re.split(rb"[\r\n]", unfinished_line + data)
        endings = [ends_well(line.removeprefix(b"data:").strip()) for line in lines if line.startswith(b"data:")]
        # Many servers close a failed stream with the usual last event.
        failed = failed or False in endings
        end.reached = not failed and (end.reached or True in endings)
        return data

    def require_end() -> None:
        look(b"\n")
        if not end.reached:
            raise IncompleteStream

    def iter_bytes(chunk_size: int | None = None) -> Iterator[bytes]:
        yield from map(look, read(chunk_size))
        require_end()

    async def aiter_bytes(chunk_size: int | None = None) -> AsyncIterator[bytes]:
        async for data in read_async(chunk_size):
            yield look(data)
        require_end()

    vars(response).update(iter_bytes=iter_bytes, aiter_bytes=aiter_bytes)
    return response
