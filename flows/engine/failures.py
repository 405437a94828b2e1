"""What kind of failure ended a job, and how long its provider has asked to be left alone."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from math import isfinite
from typing import Any

from crewledger.flows.model.children import ChildFailed
from crewledger.flows.model.failure_classes import CLASS_OF_TYPE, FailureClass

#: The attribute that marks the class of an error which replay has rebuilt.
REPLAYED = "_crewledger_replayed"
_BY_STATUS: dict[int, FailureClass] = {
    **dict.fromkeys((400, 413, 422), "invalid_input"),
    **dict.fromkeys((401, 402, 403), "permission_denied"),
    **dict.fromkeys((408, 409, 425, 429, 500, *range(502, 600)), "transient"),
}
_BY_CODE: dict[str, FailureClass] = {
    "content_filter": "unacceptable_content",
    "content_policy_violation": "unacceptable_content",
    "insufficient_quota": "permission_denied",
    "ServiceQuotaExceededException": "permission_denied",
    **dict.fromkeys(("ThrottlingException", "ModelStreamErrorException", "ModelNotReadyException"), "transient"),
}
#: The HTTP status that goes with each name that providers give to an error inside a stream.
STATUS_OF_ERROR = {
    name: status
    for status, names in {
        400: "invalid_request_error invalid_prompt context_length_exceeded content_filter ValidationException",
        401: "authentication_error",
        402: "billing_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error rate_limit_exceeded insufficient_quota",
        500: "server_error api_error InternalServerException",
        503: "ServiceUnavailableException",
        504: "timeout_error",
        529: "overloaded_error",
    }.items()
    for name in names.split()
}
# CrewAI raises these as a plain Exception or ValueError.
_BY_TEXT: dict[str, FailureClass] = {
    r"Task failed guardrail.* validation after|Agent's guardrail failed validation": "unacceptable_content",
    r"Missing required template variable|Error interpolating": "invalid_input",
}
_RETRY_AFTER: list[tuple[str, Callable[[str], float]]] = [
    ("retry-after-ms", lambda text: float(text) / 1000),
    ("retry-after", float),
    ("retry-after", lambda text: parsedate_to_datetime(text).timestamp() - time.time()),
]


def classify(error: BaseException) -> FailureClass:
    """The class of the outermost error in the chain that has one. What is not recognised is permanent."""
    return next(filter(None, map(_own_class, chain(error))), "permanent")


def deciding(error: BaseException) -> BaseException | None:
    """The error in the chain from which `classify` takes the class."""
    return next(filter(_own_class, chain(error)), None)


def is_replayed(error: BaseException | None) -> bool:
    """Whether an error came from the journal, and not from a call that this attempt made."""
    return hasattr(type(error), REPLAYED)


def retry_after(error: BaseException) -> float | None:
    """The seconds that the response behind an error asks for, in `Retry-After` or in OpenAI's `retry-after-ms`."""
    for headers in (headers for each in chain(error) for headers in _headers(each)):
        for name, read in _RETRY_AFTER:
            with suppress(KeyError, TypeError, ValueError, OverflowError):
                if isfinite(seconds := read(headers[name])):
                    return max(seconds, 0.0)
    return None


def is_transient_status(status: int) -> bool:
    return _BY_STATUS.get(status) == "transient"


def chain(error: BaseException | None) -> Iterator[BaseException]:
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _headers(error: BaseException) -> Iterator[dict[str, str]]:
    """Each place where some HTTP client or provider's package keeps the headers of a failed response."""
    response: Any = getattr(error, "response", None)
    metadata = response.get("ResponseMetadata") or {} if isinstance(response, dict) else {}
    own = (getattr(error, name, None) for name in ("headers", "litellm_response_headers"))
    for found in (getattr(response, "headers", None), metadata.get("HTTPHeaders"), *own):
        if found is not None and hasattr(found, "items"):
            yield {str(name).lower(): str(value) for name, value in found.items()}


def _own_class(error: BaseException) -> FailureClass | None:
    if isinstance(error, ChildFailed):
        return error.failure_class
    code, response = getattr(error, "code", None), getattr(error, "response", None)
    statuses = [code, getattr(error, "status_code", None), getattr(response, "status_code", None)]
    # botocore's errors hold a dict. One that came inside a stream has a code and no status.
    if isinstance(response, dict):
        code = (response.get("Error") or {}).get("Code")
        code = code[:1].upper() + code[1:] if isinstance(code, str) else None
        statuses.append((response.get("ResponseMetadata") or {}).get("HTTPStatusCode"))
    # An error inside a stream comes after a status of 200, and has only its type to go by.
    details = getattr(error, "body", None)
    details = details.get("error", details) if isinstance(details, dict) else None
    kind = details.get("type") if isinstance(details, dict) else None
    if isinstance(code, str) and code in _BY_CODE:
        return _BY_CODE[code]
    for status in (*statuses, STATUS_OF_ERROR.get(str(code)), STATUS_OF_ERROR.get(str(kind))):
        if isinstance(status, int) and 400 <= status < 600:
            return _BY_STATUS.get(status, "permanent")
    if known := [CLASS_OF_TYPE[kind.__name__] for kind in type(error).__mro__ if kind.__name__ in CLASS_OF_TYPE]:
        return known[0]
    text = error.args[0] if error.args and isinstance(error.args[0], str) else ""
    return next((failure_class for start, failure_class in _BY_TEXT.items() if re.match(start, text)), None)
