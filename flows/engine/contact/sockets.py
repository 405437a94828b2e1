"""Bytes that are about to be sent. TLS is read before it is encrypted, so that a GET can be told from a POST."""

from __future__ import annotations

import functools
import re
import socket
import ssl
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from crewledger.flows.engine.contact.facts import Contact
from crewledger.flows.engine.contact.noting import observe
from crewledger.flows.engine.scopes.run import live_runs
from crewledger.flows.engine.scopes.scope import current_scope

_REQUEST_LINE = re.compile(rb"([A-Z]{3,12}) \S+ HTTP/1\.[01]\r\n")
_HOST = re.compile(rb"\r\nhost: *(?:[^\r@]*@)?([\w.:\[\]-]+)", re.IGNORECASE)
_TLS_RECORD = re.compile(rb"[\x14-\x17]\x03[\x01-\x04]")
# CONNECT only opens a tunnel through a proxy. What is sent through it is judged by itself.
_SAFE_METHODS = (b"GET", b"HEAD", b"OPTIONS", b"CONNECT")
_LONGEST_HEAD = 64 * 1024

_accepted: WeakSet[socket.socket] = WeakSet()


def install() -> None:
    for name in ("send", "sendall", "sendto", "sendmsg", "sendfile"):
        _watch(socket.socket, name)
    # SSLSocket's other ways to send all lead to these.
    _watch(ssl.SSLSocket, "send")
    _watch(ssl.SSLSocket, "write")
    _watch(ssl.SSLObject, "write")
    accept = socket.socket.accept

    @functools.wraps(accept)
    def accept_and_remember(listener: socket.socket) -> Any:
        connection, address = accept(listener)
        _accepted.add(connection)
        return connection, address

    socket.socket.accept = accept_and_remember  # type: ignore[method-assign, assignment]


def _watch(owner: type, name: str) -> None:
    original: Callable[..., Any] = getattr(owner, name)

    @functools.wraps(original)
    def send(connection: Any, *args: Any, **kwargs: Any) -> Any:
        # An event loop wakes itself through a pair of sockets.
        if live_runs and sys._getframe(1).f_code.co_name != "_write_to_self":
            if name == "sendmsg" and args:
                args = (list(args[0]), *args[1:])
            observe(lambda: _describe(connection, name, args))
        return original(connection, *args, **kwargs)

    setattr(owner, name, send)


def _describe(connection: Any, method: str, args: tuple[Any, ...]) -> Contact | None:
    if current_scope.get() is None and (connection in _accepted or getattr(connection, "server_side", False)):
        # A server in this process is answering its client.
        return None
    try:
        parts = [memoryview(part).cast("B") for part in (args[0] if method == "sendmsg" else args[:1])]
    except (TypeError, IndexError):
        parts = []
    head, size = b"".join(part[:_LONGEST_HEAD] for part in parts), sum(map(len, parts))
    if parts and (not size or (_TLS_RECORD.match(head) and not isinstance(connection, ssl.SSLSocket | ssl.SSLObject))):
        return None
    peer = _peer(connection, args[-1] if method == "sendto" else None)
    if request := _REQUEST_LINE.match(head):
        headers = head.partition(b"\r\n\r\n")[0]
        host = found[1].decode() if (found := _HOST.search(headers)) else peer
        # Anything after the headers is a body or a second request.
        safe = request[1] in _SAFE_METHODS and size <= len(headers) + 4
        return Contact("request", f"{request[1].decode()} {host}", safe)
    if head.startswith(b"PRI * HTTP/2"):
        return Contact("unknown", f"HTTP/2 to {peer}")
    return Contact("socket", f"send to {peer}")


def _peer(connection: Any, address: Any) -> str:
    if name := getattr(connection, "server_hostname", None):
        return str(name)
    with suppress(OSError, AttributeError):
        address = address or connection.getpeername()
    return f"{address[0]}:{address[1]}" if isinstance(address, tuple) else str(address or "a socket")
