"""Reading requests and writing replies."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping
from typing import Any, TypeVar

from aiohttp import web
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import to_json

from crewledger.flows.model import gateway_json

Model = TypeVar("Model", bound=BaseModel)

MAX_BODY_BYTES = 1_114_112
#: How long a client has to send a body, once its head has been accepted.
BODY_SECONDS = 30.0


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Query(BaseModel):
    # An unknown parameter is refused, or a mistyped filter would silently give an unfiltered page.
    model_config = ConfigDict(extra="forbid")


class Refused(Exception):
    def __init__(self, status: int, detail: str | list[dict[str, Any]], headers: dict[str, str] | None = None) -> None:
        self.status, self.detail, self.headers = status, detail, headers


def reply(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=to_json(body), status=status, headers=headers, content_type="application/json")


async def read_body(request: web.Request, model: type[Model]) -> Model:
    """The JSON body as `model`. No body at all counts as an empty object."""
    too_large = Refused(413, f"the body is over the limit of {MAX_BODY_BYTES} bytes")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise Refused(415, "the body must not be compressed")
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    try:
        raw = await (request.read() if request.content.is_eof() else asyncio.wait_for(request.read(), BODY_SECONDS))
        value = json.loads(raw) if raw.strip() else {}
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except asyncio.TimeoutError:
        raise Refused(
            408, f"the body did not arrive within {BODY_SECONDS:g} seconds", {"Connection": "close"}
        ) from None
    except RecursionError:
        raise Refused(422, f"the body is nested more than {gateway_json.MAX_DEPTH} deep") from None
    except ValueError as error:
        raise Refused(422, f"the body is not valid JSON: {error}") from None
    if len(raw) > MAX_BODY_BYTES:
        raise too_large
    gateway_json.require_json(value, "body", depth=-1)
    return validated(model, value, "body")


def read_query(request: web.Request, model: type[Model]) -> Model:
    # A name that is given twice becomes a list, which all fields but `tag` refuse.
    given = {name: request.query.getall(name) for name in request.query}
    return validated(
        model, {name: values[0] if len(values) == 1 else values for name, values in given.items()}, "query"
    )


def validated(model: type[Model], value: Any, *place: str) -> Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False, include_context=False)[:20]
        detail = [
            {"loc": [*place, *problem["loc"]], "msg": problem["msg"], "type": problem["type"]} for problem in problems
        ]
        raise Refused(422, gateway_json.coerce(detail)) from None
