"""Refusals in the shape of CrewAI AMP's API, which is served under /crews/{crew_id}/."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

from aiohttp import web
from pydantic import BaseModel

from crewledger.server.http.messages import Refused, reply


class AmpError(BaseModel):
    error: str
    message: str
    #: With a 422, `missing_inputs`.
    details: dict[str, Any] | None = None


class MissingInputs(Refused):
    def __init__(self, names: list[str]) -> None:
        super().__init__(422, f"the crew needs these inputs: {', '.join(names)}")
        self.names = names


def is_amp(path: str) -> bool:
    return path.startswith("/crews/")


def amp_refusal(refusal: Refused) -> web.Response:
    """AMP keeps 422 for missing inputs, and gives any other bad body 400."""
    status, message = refusal.status, refusal.detail
    if not isinstance(message, str):
        message = "; ".join(f"{'.'.join(map(str, each['loc']))[:200]}: {each['msg']}" for each in message)
    if isinstance(refusal, MissingInputs):
        return reply(
            AmpError(error="Validation Error", message=message, details={"missing_inputs": refusal.names}), 422
        )
    status = 400 if status == 422 else status
    return reply({"error": HTTPStatus(status).phrase, "message": message}, status, refusal.headers)
