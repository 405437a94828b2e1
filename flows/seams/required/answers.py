"""An agent's work on an answer. A retry after an error replays its calls; a guardrail's retry is a new round."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

from crewai import Agent, Task
from crewai.agents.agent_builder.base_agent import BaseAgent
from crewai.agents.cache.cache_handler import CacheHandler
from crewai.lite_agent import LiteAgent
from crewai.utilities.agent_utils import is_inside_event_loop

from crewledger.flows.engine.calls import containers
from crewledger.flows.engine.scopes.guardrail_retries import Round
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import around, around_overrides, instead, require_private, wrapped
from crewledger.flows.seams.required.model_identity import input_files_digest
from crewledger.receipts.support.procedure import Procedure

#: The scope of the answer that CrewAI's error handler is about to retry.
_retrying: ContextVar[Scope | None] = ContextVar("crewledger_retrying", default=None)


def install() -> None:
    require_private(CacheHandler, "_cache")
    around(
        Agent,
        ("execute_task", "aexecute_task", "_execute_and_build_output", "_execute_and_build_output_async"),
        _answer,
    )
    around(Agent, ("_handle_execution_error", "_handle_execution_error_async"), _retry)
    around(Agent, "kickoff_async", _kickoff)
    instead(Agent, "kickoff", _kickoff_sync)
    around(LiteAgent, "kickoff", _kickoff)
    around(LiteAgent, "_invoke_loop", _other_agents_answer)
    around_overrides(BaseAgent, ("execute_task", "aexecute_task"), _other_agents_answer)


@contextmanager
def one_round(scope: Scope) -> Iterator[None]:
    """All that an agent does until it hands its answer to the guardrail. The outermost of nested uses counts."""
    if scope.kind not in ("task", "agent") or scope.round:
        yield
        return
    scope.round = scope.last_round = Round(scope.last_round)
    try:
        yield
    finally:
        scope.round = None


def is_retrying(scope: Scope) -> bool:
    return _retrying.get() is scope


def _other_agents_answer(
    scope: Scope | None, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Procedure[Any]:
    """Opens a round for an adapter to another framework, or any agent class with an `execute_task` of its own."""
    with one_round(scope) if scope else nullcontext():
        return (yield partial(original, *args, **kwargs))


def _kickoff_sync(scope: Scope, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Inside an event loop it only returns the coroutine of kickoff_async.
    return (original if is_inside_event_loop() else wrapped(original, _kickoff))(*args, **kwargs)


def _kickoff(scope: Scope, original: Callable[..., Any], agent: Agent, /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    messages = args[0] if args else kwargs.get("messages")
    files = input_files_digest(2, args, kwargs)
    inner, record = yield from containers.open_kickoff(scope, "agent", agent.role, agent, messages, files)
    return (yield from containers.enter_container(inner, record, partial(original, agent, *args, **kwargs)))


def _answer(scope: Scope, original: Callable[..., Any], agent: Agent, /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    body = partial(original, agent, *args, **kwargs)
    if is_retrying(scope):
        _rewind(scope)
        return (yield body)
    inner, record, _ = yield from containers.open_container(scope, "answer", agent.role, "")
    tools = kwargs.get("tools", args[2] if len(args) > 2 else None)
    task = kwargs.get("task", args[0] if args else None)
    inner.subject = _ToolBookkeeping(agent, task, [*(tools if isinstance(tools, list) else []), *(agent.tools or [])])
    with one_round(scope):
        return (yield from containers.enter_container(inner, record, body))


def _retry(scope: Scope, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    token = _retrying.set(scope if scope.kind == "answer" else None)
    try:
        return (yield partial(original, *args, **kwargs))
    finally:
        _retrying.reset(token)


def _rewind(scope: Scope) -> None:
    scope.check()
    journal = scope.run.journal
    with scope.run.lock:
        if not scope.fails_again and not journal.retry_last_failures(scope.key):
            journal.retry_last_answer(scope.key)
    scope.subject.restore()
    scope.rewind()


class _ToolBookkeeping:
    """CrewAI counts and caches tool calls before they reach us, and would otherwise not let replay make them again."""

    def __init__(self, agent: Agent, task: Any, tools: list[Any]) -> None:
        counters = [(tool, "current_usage_count") for tool in tools if getattr(tool, "max_usage_count", None)]
        # In text mode every third result of a task's tools carries a reminder of the format.
        counters += [(task, "used_tools")] if isinstance(task, Task) else []
        self._counts = [(owner, name, getattr(owner, name)) for owner, name in counters]
        cache = agent.tools_handler.cache if agent.tools_handler else None
        self._cache = cache._cache if cache else {}
        self._cached = set(self._cache)

    def restore(self) -> None:
        for owner, name, count in self._counts:
            setattr(owner, name, count)
        for key in set(self._cache) - self._cached:
            self._cache.pop(key, None)
