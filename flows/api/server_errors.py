"""The exception for a server's refusal: the one that the same command raises in a `Runtime`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import httpx

from crewledger.flows.model import errors
from crewledger.flows.model.headers import ERROR_HEADER
from crewledger.flows.model.views import Job, ReceiptView
from crewledger.flows.service.commands.running import NotYetStopped
from crewledger.receipts import receipt
from crewledger.receipts.support import errors as ledger_errors

_BY_NAME: dict[str, type[Exception]] = {
    name: kind
    for module in (errors, ledger_errors, receipt)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Exception) and kind.__module__ == module.__name__
}
#: For a refusal that the routes make themselves, and so has no class to name. Any other 4xx is an `InvalidRequest`.
_BY_STATUS: dict[int, type[Exception]] = {
    401: errors.Forbidden,
    403: errors.Forbidden,
    404: errors.UnknownId,
    409: errors.Conflict,
    413: errors.TooLarge,
    429: errors.QueueFull,
    507: ledger_errors.StoreFull,
}
#: What a server that is stopping, or a proxy in front of one that is down, answers.
_TEMPORARY = (408, 429, 502, 503, 504)


class ServerUnavailable(ledger_errors.StoreUnavailable, ConnectionError):
    """The server gave no usable answer. If the request was `sent`, it may or may not have been carried out."""

    def __init__(self, message: str, *, sent: bool = True, temporary: bool = False) -> None:
        super().__init__(message)
        self.sent, self.temporary = sent, temporary


def error_of(response: httpx.Response, url: httpx.URL) -> Exception:
    status, name = response.status_code, response.headers.get(ERROR_HEADER, "")
    with suppress(ValueError, TypeError, LookupError):
        body = response.json()
        detail = _detail(body["detail"])
        if status == 504 and "phase" in body:
            stopping = NotYetStopped(Job.model_validate(body), "")
            stopping.args = (detail,)
            return stopping
        kind: Any = _BY_NAME.get(name) or _BY_STATUS.get(status)
        if status == 408 or (status >= 500 and status != 507):
            return ServerUnavailable(detail, temporary=status in _TEMPORARY)
        if status >= 400:
            error: Exception = (kind or errors.InvalidRequest)(
                ReceiptView.model_validate(body["receipt"]) if "receipt" in body else detail
            )
            return error
    return not_ours(url, status)


def not_ours(url: httpx.URL, status: int = 200) -> ServerUnavailable:
    return ServerUnavailable(f"{url} answered {status}, and not as crewledger would", temporary=status in _TEMPORARY)


def _detail(detail: Any) -> str:
    if isinstance(detail, list):
        return "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in detail)
    return str(detail or "the server is not taking work")
