"""A request to the server as plain data, which only `Client` sends."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Endpoint:
    method: str
    #: The segments of the path, not yet quoted.
    path: tuple[str, ...]
    #: None leaves a parameter out.
    query: Mapping[str, Any] = field(default_factory=dict)
    body: Any = None
    headers: Mapping[str, str] = field(default_factory=dict)
    #: Whether the server may be sent it twice. Otherwise it is retried only if it certainly had no effect.
    idempotent: bool = False


def get(*path: str, **query: Any) -> Endpoint:
    return Endpoint("GET", path, query, idempotent=True)


def post(*path: str, body: Any, headers: Mapping[str, str] | None = None, idempotent: bool = False) -> Endpoint:
    return Endpoint("POST", path, body=body, headers=headers or {}, idempotent=idempotent)
