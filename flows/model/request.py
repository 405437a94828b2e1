"""A request to start a job, and the hash that binds its action id to it."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from crewledger.flows.model import gateway_json
from crewledger.flows.model.addresses import Address
from crewledger.flows.model.amp import FIELD_NAMES, MAX_META_BYTES, AmpHooks
from crewledger.flows.model.errors import InvalidRequest, TooLarge
from crewledger.flows.model.start_options import StartOptions

MAX_INPUT_BYTES = 1024 * 1024
MAX_ID_LENGTH = 256
MAX_NOTE_LENGTH = 2048
MAX_TIMEOUT_MS = 365 * 24 * 3600 * 1000
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


@dataclass(frozen=True)
class Request:
    crew_id: str
    action_id: str
    input: dict[str, Any] = field(default_factory=dict)
    operation: str = "run"
    idempotency_key: str = ""
    timeout_ms: int | None = None
    #: Applies when the request names no timeout, and is no part of its hash.
    default_timeout_ms: int | None = None
    #: On the "executing" clock, time in the queue and time spent waiting do not count towards the timeout.
    clock: Literal["wall", "executing"] = "wall"
    stream: bool = False
    trace_context: dict[str, str] = field(default_factory=dict)
    options: StartOptions = field(default_factory=StartOptions)
    #: Whether a caller blocks on the job, and so sees a failure at once.
    attended: bool = True
    #: For a kickoff through CrewAI AMP's API.
    amp_hooks: AmpHooks | None = None

    def __post_init__(self) -> None:
        checked_input(self.input)
        if (timeout := self.timeout_ms) is not None and (type(timeout) is not int or not 0 < timeout <= MAX_TIMEOUT_MS):
            raise InvalidRequest(f"timeout_ms must be a whole number from 1 to {MAX_TIMEOUT_MS}, not {timeout!r}")
        for name, url in self.receivers().items():
            Address.parse(url, name)
        if self.amp_hooks and gateway_json.size(self.amp_hooks.meta) > MAX_META_BYTES:
            raise TooLarge(f"meta is over the limit of {MAX_META_BYTES} bytes of UTF-8 JSON")

    def receivers(self) -> dict[str, str]:
        """The addresses that it gives for webhooks, by the names of their fields."""
        urls = {FIELD_NAMES[kind]: url for kind, url in self.amp_hooks.urls.items()} if self.amp_hooks else {}
        return urls | ({"callback_url": self.options.callback_url} if self.options.callback_url else {})

    def digest(self) -> str:
        """The gateway contract's `input_hash`, which also covers any start options."""
        names = ("action_id", "crew_id", "idempotency_key", "input", "operation", "timeout_ms")
        bound = {name: getattr(self, name) for name in names} | self.options.given()
        bound |= {"amp_hooks": self.amp_hooks.model_dump()} if self.amp_hooks else {}
        text = json.dumps(bound, sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()


def checked_id(value: str, name: str = "action_id") -> str:
    if not isinstance(value, str) or not value.strip() or len(value) > MAX_ID_LENGTH:
        raise InvalidRequest(f"{name} must be a string of 1 to {MAX_ID_LENGTH} characters, and not blank")
    gateway_json.require_json(value, name)
    if _CONTROL_CHARACTER.search(value):
        raise InvalidRequest(f"{name} must hold no control characters")
    return value


def trimmed_id(value: str, name: str) -> str:
    """For an id that a person may have pasted with space around it."""
    return checked_id(value.strip() if isinstance(value, str) else value, name)


def require_text(value: str, name: str) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"{name} must be text, not a {type(value).__name__}")
    return value


def checked_note(value: str | None, name: str, limit: int = MAX_INPUT_BYTES) -> str | None:
    """Free text that a person may add to a command."""
    if value is not None and (not isinstance(value, str) or len(value) > limit):
        raise InvalidRequest(f"{name} must be text of at most {limit} characters")
    gateway_json.require_json(value, name)
    return value


def require_one_of(value: object, choices: tuple[str, ...], name: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InvalidRequest(f"{name} is one of {', '.join(choices)}, not {repr(value)[:300]}")


def checked_action_id(value: str) -> str:
    """An action id must survive being pasted into a URL, or its job could be neither read nor cancelled."""
    if re.search(r"[/\\?#]|%[0-9A-Fa-f]{2}|^\.\.?$|^\s|\s$", checked_id(value)):
        raise InvalidRequest(
            "action_id must be usable in a URL path: no /, \\, ?, # or percent escape, no outer space, and not . or .."
        )
    return value


def checked_input(value: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidRequest(f"input must be an object, not a {type(value).__name__}")
    gateway_json.require_json(value, "input")
    if (size := gateway_json.size(value)) > MAX_INPUT_BYTES:
        raise TooLarge(f"input is {size} bytes of UTF-8 JSON, and the limit is {MAX_INPUT_BYTES}")
    return value
