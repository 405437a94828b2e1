"""HTTP for `Client`: sending an endpoint, retrying where that is safe, and raising the errors that `Runtime` would."""

from __future__ import annotations

import ssl
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from typing import Any
from urllib.parse import quote

import httpx
import tenacity

from crewledger.flows.api.endpoint import Endpoint
from crewledger.flows.api.server_errors import ServerUnavailable, error_of
from crewledger.flows.model import gateway_json
from crewledger.flows.model.errors import InvalidRequest, QueueFull
from crewledger.flows.model.loopback import is_loopback
from crewledger.flows.runner.async_methods import sleep
from crewledger.receipts import StoreError

_CONNECT_SECONDS = 10
#: A stream sends a keep-alive every 10 seconds, so this much silence means that the connection is dead.
_READ_SECONDS = 30
#: Erasing and backing up take as long as the store is large, and cannot be sent again.
_SINGLE_TRY_SECONDS = 600
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)


class Connection:
    def __init__(self, url: str, token: str | bytes | None, tls: ssl.SSLContext | None, allow_http: bool) -> None:
        self.url = _checked_url(url, allow_http)
        # Loading the certificates takes longer than a whole command.
        tls = tls or (ssl.create_default_context() if self.url.scheme == "https" else _NO_CERTIFICATES)
        self._options: dict[str, Any] = {
            "base_url": self.url,
            "headers": {} if token is None else {b"Authorization": b"Bearer " + _checked_token(token)},
            "verify": tls,
            # Over plain http://, a proxy that the environment names would read the token.
            "trust_env": self.url.scheme == "https" and not is_loopback(self.url.host),
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=20),
        }
        self._http = httpx.Client(**self._options)

    def close(self) -> None:
        self._http.close()

    def send(self, endpoint: Endpoint, deadline: float, *, seconds: float | None = None) -> bytes:
        """The body of the answer. Retries until `deadline`, and waits `seconds` at most for each answer."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: may_retry(endpoint, error)),
            wait=tenacity.wait_random_exponential(multiplier=0.1, max=2),
            stop=lambda _: time.monotonic() >= deadline,
            sleep=lambda pause: sleep(min(pause, deadline - time.monotonic())),
            reraise=True,
        )

        def once() -> bytes:
            with self.open(endpoint, seconds) as response:
                return response.read()

        return retrying(once)

    @contextmanager
    def open(self, endpoint: Endpoint, seconds: float | None = None) -> Iterator[httpx.Response]:
        """One try, whose body is still to be read."""
        request = self._request(endpoint, seconds)
        with self._named_errors(endpoint), closing(self._http.send(request, stream=True)) as response:
            if not response.is_success:
                response.read()
                raise error_of(response, self.url)
            yield response

    @asynccontextmanager
    async def open_async(self, endpoint: Endpoint) -> AsyncIterator[httpx.Response]:
        """As `open`. An async client belongs to one event loop, so each stream has its own."""
        request = self._request(endpoint, None)
        with self._named_errors(endpoint):
            async with httpx.AsyncClient(**self._options) as http:
                response = await http.send(request, stream=True)
                if not response.is_success:
                    await response.aread()
                    raise error_of(response, self.url)
                yield response

    def _request(self, endpoint: Endpoint, seconds: float | None) -> httpx.Request:
        if self._http.is_closed:
            raise StoreError("this Client has been closed")
        query = {name: value for name, value in endpoint.query.items() if value is not None}
        gateway_json.require_json(query, "query")
        gateway_json.require_json(endpoint.body, "body", depth=-1)
        seconds = min(seconds or _SINGLE_TRY_SECONDS, _READ_SECONDS if endpoint.idempotent else _SINGLE_TRY_SECONDS)
        try:
            return self._http.build_request(
                endpoint.method,
                # A bare dot would be read as a folder.
                "/".join(quote(segment, safe="").replace(".", "%2E") for segment in endpoint.path),
                params=query,
                content=None if endpoint.method == "GET" else gateway_json.dumps(endpoint.body),
                headers=[(b"Content-Type", b"application/json")]
                + [(name.encode(), value.encode()) for name, value in endpoint.headers.items()],
                timeout=httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS)),
            )
        except (httpx.InvalidURL, ValueError) as error:
            raise InvalidRequest(f"an argument cannot be sent: {error}") from None

    @contextmanager
    def _named_errors(self, endpoint: Endpoint) -> Iterator[None]:
        try:
            yield
        except httpx.LocalProtocolError:
            raise InvalidRequest("an argument cannot be sent in a header") from None
        except httpx.HTTPError as error:
            sent = not isinstance(error, _NEVER_SENT)
            message = f"no answer from {self.url}: {str(error) or type(error).__name__}"
            if sent and endpoint.method != "GET":
                message += "; the request may have been carried out"
            lasting = "CERTIFICATE_VERIFY_FAILED" in str(error)
            raise ServerUnavailable(message, sent=sent, temporary=not lasting) from None


_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def may_retry(endpoint: Endpoint, error: BaseException) -> bool:
    if isinstance(error, ServerUnavailable):
        return error.temporary and (endpoint.idempotent or not error.sent)
    return isinstance(error, QueueFull)


def _checked_url(text: str, allow_http: bool) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(str(text).strip())
        if url.scheme == "http" and url.host and not is_loopback(url.host) and not allow_http:
            raise InvalidRequest(
                f"the url would send the token to {url.host} unencrypted; use https://, or if you trust the network "
                "between, as inside Docker Compose or Kubernetes, say so: Client(..., allow_http=True) in Python, "
                "and --allow-http or AIP_CREWAI_ALLOW_HTTP=1 on the command line"
            )
        if url.scheme in ("http", "https") and url.host and not (url.userinfo or url.query or url.fragment):
            return url
    raise InvalidRequest("the url is the server's address, such as http://127.0.0.1:8090")


def _checked_token(token: str | bytes) -> bytes:
    raw = token.encode(errors="replace") if isinstance(token, str) else token
    if not isinstance(raw, bytes) or not raw.strip() or any(byte <= 0x20 or byte == 0x7F for byte in raw.strip()):
        raise InvalidRequest("the token must be text without spaces or control characters, or None")
    return raw.strip()
