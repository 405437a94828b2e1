"""A call that is blocked in a wait, and what beside it may move its job on."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal

from crewledger.flows.engine.scopes.frame import Frame
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.model.waits import Wait

#: "lost": the Flow no longer wants the answer.
Outcome = Literal["settled", "stopped", "lost"]


@dataclass(eq=False)
class BlockedCall:
    scope: Scope
    entry: Wait
    #: Whether an approval has been decided. None for other waits, which settling takes off the job's list.
    decided: Callable[[], bool] | None
    in_race: bool
    blocks_loop: bool
    #: The event loop on which the call is awaited.
    loop: asyncio.AbstractEventLoop | None
    over: Future[Outcome] = field(default_factory=Future)


def reason_beside(blocked: list[BlockedCall], others: set[Frame]) -> str | None:
    """Why the job must stay although replay could bring it back: something other than an answer may move it on."""
    if racing := next((wait for wait in blocked if wait.in_race), None):
        return f"{racing.scope.place()} is in a race that another step may win"
    if others and not any(wait.blocks_loop for wait in blocked):
        return f"{min(scope.place() for scope in others)} is still running"
    if timed := next(filter(has_timer, blocked), None):
        return f"{timed.scope.place()} waits beside a timer of asyncio"
    return None


def has_timer(wait: BlockedCall) -> bool:
    """Whether its event loop will move on by itself, as under `asyncio.wait_for` or beside `asyncio.sleep`."""
    return any(not timer.cancelled() for timer in list(getattr(wait.loop, "_scheduled", ())))
