"""Whose code is at work, read from the stack: the user's, or housekeeping that is done on the user's behalf."""

from __future__ import annotations

import sys
from functools import cache
from types import CodeType, FrameType
from typing import Literal
from weakref import WeakSet

from crewledger.flows.engine.users_code import is_users_module

#: "library" means that only third-party code was found, as in a task that runs a coroutine of httpx.
Caller = Literal["user", "housekeeping", "library"]
_Role = Literal["user", "housekeeping", "always housekeeping", "library", "entry"]

# The first prefix that fits a module's name gives its role. An "entry" calls code that it was handed.
_ROLES: tuple[tuple[_Role, tuple[str, ...]], ...] = (
    ("library", ("crewledger.flows.engine.contact.", "crewledger.flows.seams.features.mcp_calls.")),
    ("library", ("crewai.mcp.", "crewai.tools.")),
    ("library", ("crewledger.flows.testing.unrecorded.", "crewledger.flows.testing.rewrites.")),
    ("library", ("crewledger.flows.seams.required.timeouts.",)),
    ("user", ("crewledger.flows.demo.", "crewai.hooks.dispatch.", "crewai.events.utils.handlers.")),
    (
        "entry",
        (
            "crewledger.receipts.support.procedure.",
            "crewledger.flows.engine.calls.steps.",
            "crewai.flow.flow_wrappers.",
        ),
    ),
    ("entry", ("asyncio.events.",)),
    ("always housekeeping", ("logging.", "loguru.", "structlog.", "warnings.")),
    ("always housekeeping", ("opentelemetry.sdk.", "sentry_sdk.transport.")),
    # CrewAI's stores may have a backend of the user's.
    ("always housekeeping", ("crewai.flow.persistence.", "crewai.knowledge.", "crewai.memory.", "crewai.rag.")),
    ("housekeeping", ("crewledger.", "crewai.", "crewai_core.", "crewai_files.")),
    ("housekeeping", ("importlib.", "_frozen_importlib.", "_frozen_importlib_external.", "_pytest.", "coverage.")),
    ("housekeeping", ("platform.", "ctypes.util.", "tiktoken.")),
)

#: The code of functions marked `@resumable`. A hook or a listener has no record, so it is known by its frame.
resumable_code: WeakSet[CodeType] = WeakSet()


def caller(*, through_imports: bool = False) -> Caller:
    """The nearest frame that is no mere library decides, except beneath logging and CrewAI's stores."""
    found: Caller = "library"
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        role = role_of(module, frame.f_code.co_filename)
        if role == "always housekeeping":
            return "housekeeping"
        if role == "housekeeping" and through_imports and "importlib" in module:
            role = "library"
        if role == "housekeeping":
            return "user" if found == "user" else role
        if role == "entry":
            break
        found = "user" if role == "user" else found
        frame = frame.f_back
    return found


def is_beneath(modules: tuple[str, ...]) -> bool:
    return any(f"{frame.f_globals.get('__name__')}.".startswith(modules) for frame in _frames())


def is_in_resumable_function() -> bool:
    for frame in _frames():
        if frame.f_code in resumable_code:
            return True
        if role_of(str(frame.f_globals.get("__name__")), frame.f_code.co_filename) in ("entry", "housekeeping"):
            break
    return False


def role_of(module: str, filename: str) -> _Role:
    generated = filename == "<string>" and module != "__main__"
    return _listed_role(module) or ("user" if not generated and is_users_module(module, filename) else "library")


@cache
def _listed_role(module: str) -> _Role | None:
    return next((role for role, prefixes in _ROLES if f"{module}.".startswith(prefixes)), None)


def _frames() -> list[FrameType]:
    frames = [sys._getframe(1)]
    while outer := frames[-1].f_back:
        frames.append(outer)
    return frames
