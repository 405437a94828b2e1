"""Accepting connections: no more than there are descriptors for, and none that never finishes its request.

asyncio's own accept loop has no limit, and once descriptors run out it logs and retries thousands of times a second.
"""

from __future__ import annotations

import asyncio
import logging
import resource
import socket
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from math import inf

from aiohttp import web

log = logging.getLogger("crewledger")

#: How long a client has to send the head of a request, from connecting or from the head's first byte.
HEAD_SECONDS = 20.0
_BACKLOG = 2048
#: The rest of the descriptors are for the store and the workers.
_SHARE_OF_DESCRIPTORS = 0.6
_RETRY_SECONDS = 0.1
_WARN_EVERY_SECONDS = 60.0


@asynccontextmanager
async def listening(server: web.Server, host: str, port: int, tls: ssl.SSLContext | None) -> AsyncIterator[int]:
    """Serve on each address of the host. Gives the port."""
    loop = asyncio.get_running_loop()
    with ExitStack() as opened:
        async with await loop.create_server(asyncio.Protocol, host, port, start_serving=False) as bound:
            sockets = [opened.enter_context(each.dup()) for each in bound.sockets]
        for each in sockets:
            each.listen(_BACKLOG)
        listener = _Listener(server, tls)
        accepting = [asyncio.create_task(listener.accept_from(each)) for each in sockets]
        try:
            yield sockets[0].getsockname()[1]
        finally:
            for task in accepting:
                task.cancel()
            await asyncio.wait(accepting)


@web.middleware
async def mark_busy(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """A connection whose request is being served has no deadline, and is not dropped to make room."""
    connection = request.transport.get_protocol() if request.transport else None
    if not isinstance(connection, _Connection):
        return await handler(request)
    connection.begin_request()
    try:
        return await handler(request)
    finally:
        connection.end_request()


class _Listener:
    def __init__(self, server: web.Server, tls: ssl.SSLContext | None) -> None:
        self.server, self.tls = server, tls
        self.open: set[_Connection] = set()
        #: The connections with no request being served, longest idle first.
        self.idle: dict[_Connection, None] = {}
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = inf if descriptors == resource.RLIM_INFINITY else int(descriptors * _SHARE_OF_DESCRIPTORS)
        self._warned = -inf

    async def accept_from(self, listening_socket: socket.socket) -> None:
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listening_socket)
            except OSError as error:
                self._warn(f"cannot accept a connection: {error.strerror}")
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            while len(self.open) >= self._most:
                self._warn(f"{len(self.open)} connections are open; idle ones are dropped and new ones wait")
                # One that is kept alive between requests may be about to send another, so it goes last.
                unfinished = (each for each in self.idle if each.owes_a_head)
                if oldest := next(unfinished, None) or next(iter(self.idle), None):
                    oldest.drop()
                await asyncio.sleep(0 if oldest else _RETRY_SECONDS)
            _Connection(self, accepted)

    def _warn(self, trouble: str) -> None:
        if time.monotonic() - self._warned > _WARN_EVERY_SECONDS:
            self._warned = time.monotonic()
            log.warning("%s; raise the limit on open files (ulimit -n) if this is ordinary load", trouble)


class _Connection(asyncio.Protocol):
    """Passes everything on to aiohttp, and times the head of each request."""

    def __init__(self, listener: _Listener, accepted: socket.socket) -> None:
        self._listener, self._handler = listener, listener.server()
        self._transport: asyncio.Transport | None = None
        self._deadline: asyncio.TimerHandle | None = None
        listener.open.add(self)
        listener.idle[self] = None
        self._opening = asyncio.create_task(self._open(accepted))
        self._expect_head()

    @property
    def owes_a_head(self) -> bool:
        return self._deadline is not None

    def begin_request(self) -> None:
        self._listener.idle.pop(self, None)
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def end_request(self) -> None:
        if self in self._listener.open:
            self._listener.idle[self] = None

    def drop(self) -> None:
        self._forget()
        if self._transport:
            self._transport.abort()
        else:
            self._opening.cancel()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        self._handler.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._forget()
        if self._transport:
            self._handler.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        if self in self._listener.idle and not self.owes_a_head:
            # A new request has begun, so this is now the youngest of those that may be dropped.
            self._listener.idle[self] = self._listener.idle.pop(self)
            self._expect_head()
        self._handler.data_received(data)

    def eof_received(self) -> None:
        self._handler.eof_received()

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()

    async def _open(self, accepted: socket.socket) -> None:
        with suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(lambda: self, accepted, ssl=self._listener.tls)
            return
        self._forget()

    def _expect_head(self) -> None:
        self._deadline = self._deadline or asyncio.get_running_loop().call_later(HEAD_SECONDS, self.drop)

    def _forget(self) -> None:
        self.begin_request()
        self._listener.open.discard(self)
