"""Every httpx client reads the CA bundle anew, and `LLM(...)` makes two. In a job, equal trust shares one context."""

from __future__ import annotations

import os
import ssl
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import certifi
import httpx

from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import instead


def install() -> None:
    for transport in (httpx.HTTPTransport, httpx.AsyncHTTPTransport):
        instead(transport, "__init__", _open_transport)


def shared_context() -> ssl.SSLContext:
    """What httpx would make by default. A change to anything that it is made from gives a new one."""
    bundle = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR") or certifi.where()
    try:
        status = os.stat(bundle)
    except OSError:
        return httpx.create_ssl_context()
    # Libraries such as truststore replace these two.
    makers = ssl.SSLContext, ssl.create_default_context
    return _context(bundle, status.st_ino, status.st_size, status.st_ctime_ns, os.environ.get("SSLKEYLOGFILE"), makers)


@lru_cache(maxsize=4)
def _context(*_made_from: object) -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _open_transport(_: Scope, original: Callable[..., None], transport: Any, /, *args: Any, **options: Any) -> None:
    # A client certificate and HTTP/2 are both written into the context, so those clients keep their own.
    own = args or options.get("cert") or options.get("http2") or not options.get("trust_env", True)
    if options.get("verify", True) is True and not own:
        options["verify"] = shared_context()
    original(transport, *args, **options)
