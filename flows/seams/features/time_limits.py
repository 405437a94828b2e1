"""`max_execution_time`. CrewAI only stops waiting for the agent, whose thread would go on calling tools."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from crewai import Agent

from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import around
from crewledger.receipts.support.procedure import Procedure


def install() -> None:
    around(Agent, ("_execute_with_timeout", "_aexecute_with_timeout"), _within_limit)


def _within_limit(scope: Scope, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    body = partial(original, *args, **kwargs)
    if scope.kind != "answer" or scope.record is None:
        return (yield body)
    run, details = scope.run, scope.record.body
    if scope.fails_again and "timed_out" in details:
        # Replay is quick, so the agent would now finish in time. It gets what it had recorded, and then the same error.
        scope.expired = True
        with suppress(Exception):
            yield body
        scope.check()
        raise TimeoutError(details["timed_out"])
    with run.lock:
        details.pop("timed_out", None)
    try:
        return (yield body)
    except TimeoutError as error:
        scope.expired = True
        with run.lock:
            details["timed_out"] = run.scrub(str(error))
        raise
