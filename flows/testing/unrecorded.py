"""Notices plain code doing what can hardly be safe to do twice: appending to a file, posting, sending mail."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import httpx

from crewledger.flows.replay.scope import current_scope
from crewledger.flows.store.records import PLAIN_CODE, Record
from crewledger.flows.testing.tally import happened

_WRITING_REQUEST = re.compile(rb"(POST|PATCH) ([^ ?]*)")
_INTO_USER_CODE = ("crewai.flow.flow_wrappers", "crewledger.flows.replay", "crewledger.receipts.procedure")
#: What these do on a step's behalf is bookkeeping.
_MACHINERY = ("crewai", "crewai_core", "crewledger", "logging")
_WATCHERS = (__name__, "crewledger.flows.testing.rewrites")


def watch() -> None:
    """For the rest of this process's life."""
    sys.addaudithook(_audit)
    # httpx writes straight to its socket, which raises no audit event.
    for client in (httpx.Client, httpx.AsyncClient):
        client.send = _noticing(client.send)  # type: ignore[method-assign]


def _noticing(send: Any) -> Any:
    def noticing(client: Any, request: httpx.Request, **options: Any) -> Any:
        if request.method in ("POST", "PATCH"):
            _notice(f"{request.method} {request.url.path}")
        return send(client, request, **options)

    return noticing


def _audit(event: str, details: tuple[Any, ...]) -> None:
    if event == "open" and details[2] & os.O_APPEND and not isinstance(details[0], int):
        _notice(f"append to {Path(os.fsdecode(details[0])).name}")
    elif event == "http.client.send" and isinstance(details[1], bytes):
        if request := _WRITING_REQUEST.match(details[1]):
            _notice(request[0].decode(errors="replace"))
    elif event == "smtplib.send" and str(details[1]).lower().startswith(("mail from", "b'mail from")):
        _notice("send mail")


def _notice(name: str) -> None:
    if plain_code_at_work():
        happened(name)


def plain_code_at_work() -> Record | None:
    """The step or callback whose own code led to this call, if one did."""
    scope = current_scope.get()
    if scope and scope.kind in PLAIN_CODE and not scope.unrecorded and _asked_by_user(sys._getframe()):
        return scope.record
    return None


def _asked_by_user(frame: FrameType | None) -> bool:
    """Whether the nearest caller that is either machinery or the way into user code is the latter."""
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_INTO_USER_CODE):
            return True
        if not module.startswith(_WATCHERS) and module.partition(".")[0] in _MACHINERY:
            return False
        frame = frame.f_back
    return True
