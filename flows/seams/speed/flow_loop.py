"""A Flow hands each plain step to a thread, and waits. In a job, a step that runs alone stays on the Flow's thread.

An agent's loop is a Flow too, so one model call would otherwise cost some thirty hand-offs.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from crewai.flow.runtime import Flow

from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import instead, require_private
from crewledger.flows.seams.required.inline_loop import run_flow, stack_is_deep


def install() -> None:
    require_private(Flow, "_definition")
    Flow.model_fields["stream"]
    instead(Flow, "kickoff", _kickoff)
    instead(Flow, "_execute_start_method", _start_again)


def _kickoff(_: Scope, original: Callable[..., Any], flow: Any, /, *args: Any, **kwargs: Any) -> Any:
    plain_call = len(args) <= 2 and kwargs.keys() <= {"inputs", "input_files"} and not flow.stream
    if plain_call and asyncio._get_running_loop() is None and (flow.is_crewai_internal or _only_plain_steps(flow)):
        return run_flow(flow.kickoff_async(*args, **kwargs))
    return original(flow, *args, **kwargs)


def _start_again(_: Scope, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A loop through `@start("again")` recurses, and our own frames would end it sooner. A task has an empty stack."""
    turn = original(*args, **kwargs)
    return asyncio.ensure_future(turn) if stack_is_deep() else turn


def _only_plain_steps(flow: Any) -> bool:
    """A plain step that ran on the loop's thread would deadlock if it waited for work that an async step began."""
    kind: Any = type(flow)
    return _class_is_plain(kind, tuple(flow._definition.methods))


@lru_cache(maxsize=256)
def _class_is_plain(kind: Any, steps: tuple[str, ...]) -> bool:
    def is_async(method: Any) -> bool:
        return inspect.iscoroutinefunction(inspect.unwrap(method, stop=inspect.iscoroutinefunction))

    own_kickoff = inspect.unwrap(kind.kickoff_async) is not inspect.unwrap(Flow.kickoff_async)
    return not own_kickoff and all(hasattr(kind, name) and not is_async(getattr(kind, name)) for name in steps)
