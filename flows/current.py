"""What a step, a callback or a tool can know of the job that runs it, and how it makes that job wait."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from crewledger.flows.engine.calls.maps import map_call
from crewledger.flows.engine.calls.waits import wait
from crewledger.flows.engine.contact.threads import scope_in_force
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.engine.scopes.unwinding import skip_handlers
from crewledger.flows.model.children import DEFAULT_CONCURRENCY
from crewledger.flows.model.errors import InvalidRequest, NoRunInScope
from crewledger.flows.model.signals import checked_signal_name
from crewledger.receipts.support.procedure import Procedure, drive, drive_async

Json = dict[str, Any]
Duration = float | timedelta
LONGEST_WAIT_DAYS = 36_500


@dataclass(frozen=True)
class CurrentJob:
    """Its waits outlive the process and hold no slot. Each has an `_async` form, which leaves the event loop free."""

    action_id: str
    tags: dict[str, str]
    #: The name of the token or the local account that started the job. A fork has that of its source.
    caller: str

    def sleep(self, seconds: Duration | None = None, *, until: datetime | None = None) -> None:
        """Return after so many seconds or a `timedelta`, or at the time `until`. The first call fixes that time."""
        drive(_sleep(seconds, until))

    async def sleep_async(self, seconds: Duration | None = None, *, until: datetime | None = None) -> None:
        await drive_async(_sleep(seconds, until))

    def wait_for(self, name: str, timeout: Duration | None = None) -> Any:
        """The JSON of the next signal of this name, which may have come already. Raises `TimeoutError` without one."""
        return drive(_wait_for(name, timeout))

    async def wait_for_async(self, name: str, timeout: Duration | None = None) -> Any:
        return await drive_async(_wait_for(name, timeout))

    def map(self, crew_id: str, inputs: Iterable[Json], *, concurrency: int = DEFAULT_CONCURRENCY) -> list[Json]:
        """Run a child job of this crew for each input, so many at a time, and return each one's `output`, in order.

        If any does not complete, the others still run, and then `ChildFailed` is raised.
        """
        return drive(_map(crew_id, inputs, concurrency))

    async def map_async(
        self, crew_id: str, inputs: Iterable[Json], *, concurrency: int = DEFAULT_CONCURRENCY
    ) -> list[Json]:
        return await drive_async(_map(crew_id, inputs, concurrency))


def current_job() -> CurrentJob:
    """The job that runs the calling code. Raises `NoRunInScope` outside one."""
    job = _scope("current_job()").run.job
    return CurrentJob(job.action_id, dict(job.options.tags), next(iter(job.started_by), ""))


def _sleep(seconds: Duration | None, until: datetime | None) -> Procedure[None]:
    if (seconds is None) == (until is None):
        raise InvalidRequest("sleep() takes either a duration or until=")
    arguments: dict[str, Any]
    if until is None:
        arguments = {"seconds": _seconds(seconds, "the duration of sleep()")}
        due_at = time.time() + arguments["seconds"]
    elif not isinstance(until, datetime) or until.utcoffset() is None:
        raise InvalidRequest(f"until must be a datetime with a time zone, not {until!r}")
    else:
        arguments, due_at = {"until": until.isoformat()}, max(until.timestamp(), 1)
        _seconds(due_at - time.time(), "the time until sleep() ends")
    scope = _recorded_scope("sleep()")
    yield from _in_job_code(scope, wait(scope, "timer", "sleep", arguments=arguments, due_at=due_at))


def _wait_for(name: str, timeout: Duration | None) -> Procedure[Any]:
    checked_signal_name(name)
    seconds = None if timeout is None else _seconds(timeout, "the timeout of wait_for()")
    scope = _recorded_scope("wait_for()")
    waiting = wait(
        scope,
        "signal",
        f"wait_for {name}",
        arguments={} if seconds is None else {"timeout": seconds},
        due_at=None if seconds is None else time.time() + seconds,
        if_due=TimeoutError(f"the signal {name!r} did not come in time"),
        name=name,
    )
    return (yield from _in_job_code(scope, waiting))["payload"]


def _map(crew_id: str, inputs: Iterable[Json], concurrency: int) -> Procedure[list[Json]]:
    scope = _recorded_scope("map()")
    outputs: list[Json] = yield from _in_job_code(scope, map_call(scope, crew_id, inputs, concurrency))
    return outputs


def _seconds(duration: object, what: str) -> float:
    """A duration below zero is over already, as one that was computed from a deadline may be."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > -math.inf:
        raise InvalidRequest(f"{what} must be a number of seconds or a timedelta, not {duration!r}")
    if seconds > LONGEST_WAIT_DAYS * 86_400:
        raise InvalidRequest(f"{what} must be at most {LONGEST_WAIT_DAYS} days")
    return max(seconds, 0)


def _scope(call: str) -> Scope:
    if (scope := scope_in_force()) is None:
        raise NoRunInScope(
            f"{call} was called outside a job; call it from a step, a callback or a tool of a crew or Flow that "
            "crewledger runs"
        )
    return scope


def _recorded_scope(call: str) -> Scope:
    if (scope := _scope(call)).unrecorded:
        raise NoRunInScope(f"{call} cannot be used in reconcile, an approval test or memory, which are not recorded")
    return scope


def _in_job_code(scope: Scope, procedure: Procedure[Any]) -> Procedure[Any]:
    """A job that leaves memory must run none of the caller's `except Exception` blocks on its way out."""
    try:
        return (yield from procedure)
    except Exception:
        skip_handlers(scope)
        raise
