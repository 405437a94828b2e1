"""`call` and `acall` of every model class. No hook can supply an answer, so the methods themselves are wrapped."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from crewai import LLM
from crewai.events.stream_context import add_stream_sink, reset_stream_sinks
from crewai.events.types.llm_events import LLMCallCompletedEvent, LLMStreamChunkEvent
from crewai.llms.base_llm import BaseLLM, _call_stream_override_var, llm_call_context
from crewai.utilities.token_counter_callback import TokenCalcHandler
from pydantic import BaseModel

from crewledger.flows.engine.call_policy import CallPolicy, call_policy_of
from crewledger.flows.engine.calls.effects import tool_call
from crewledger.flows.engine.calls.models import ModelCall, model_call
from crewledger.flows.engine.calls.rate_limits import RateLimit
from crewledger.flows.engine.scopes.run import label
from crewledger.flows.engine.scopes.scope import Scope, current_scope
from crewledger.flows.seams.patching import around_overrides, when_imported, wrapped
from crewledger.flows.seams.required import model_usage
from crewledger.flows.seams.required.max_rpm import max_rpm_of
from crewledger.flows.seams.required.model_identity import prompt_of
from crewledger.flows.seams.required.stream_ends import asks_for_stream, whole_stream
from crewledger.flows.seams.required.tool_calls import as_wrapped, belongs_to_tool
from crewledger.flows.store.records import Record
from crewledger.receipts import codec
from crewledger.receipts.support.procedure import Procedure

_PARAMETERS = tuple(inspect.signature(BaseLLM.call).parameters)[1:]
_SHORTEST_KEY = 8


def install() -> None:
    around_overrides(BaseLLM, ("call", "acall"), _call)
    when_imported("azure.ai.inference.models", _store_azure_tool_calls)


def _store_azure_tool_calls(models: Any) -> None:
    """The other providers' answers are plain values or pydantic models."""
    kind = models.ChatCompletionsToolCall
    codec.register_type(kind, kind.as_dict, kind)


def _call(scope: Scope | None, original: Callable[..., Any], llm: Any, /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    if scope is None:
        return (yield partial(original, llm, *args, **kwargs))
    names = _parameters(original)
    given = dict(zip(names, args, strict=False)) | kwargs
    checked = partial(whole_stream, llm, structured=bool(given.get("response_model")))
    rate_limit = RateLimit(scope, str(llm.model), max_rpm_of(scope, given.get("from_agent")))
    if scope.unrecorded or isinstance(scope, ModelCall):
        scope.check()
        if scope.unrecorded:
            scope.run.limits.check_spending(scope, will_spend=True)
            scope.run.limits.require_price(scope, str(llm.model), model_usage.provider_of(llm))
        with checked():
            call = partial(original, llm, *args, **kwargs)
            return (yield from rate_limit.unrecorded(call)) if scope.unrecorded else (yield call)

    if functions := given.get("available_functions"):
        functions = {name: _as_tool(name, function) for name, function in functions.items()}
        args = tuple(functions if name == "available_functions" else given[name] for name in names[: len(args)])
        kwargs = {name: functions if name == "available_functions" else value for name, value in kwargs.items()}
    if isinstance(key := getattr(llm, "api_key", None), str) and len(key) >= _SHORTEST_KEY:
        scope.run.secrets.add(key)
    shape, agent = given.get("response_model"), given.get("from_agent")
    streams = asks_for_stream(llm)
    gives_text = model_usage.is_provider_class(llm) and not shape and not functions
    listener = _Listener(scope, llm)

    def ask() -> Any:
        with checked():
            return original(llm, *args, **kwargs)

    async def ask_async() -> Any:
        with checked():
            return await original(llm, *args, **kwargs)

    sink = add_stream_sink(listener.hear)
    try:
        answer = yield from model_call(
            scope,
            str(llm.model),
            prompt_of(llm, given, _own_arguments(given)),
            ask_async if inspect.iscoroutinefunction(original) else ask,
            provider=model_usage.provider_of(llm),
            agent={"agent_role": label(agent.role), "agent_id": str(agent.id)} if agent else {},
            rate_limit=rate_limit,
            functions=given.get("available_functions"),
            live=scope.run.job.stream and gives_text and not streams and _may_stream(llm),
            on_end=listener.meter.conclude,
            on_replay=partial(_as_if_asked, llm, given, streams),
        )
    finally:
        reset_stream_sinks(sink)
    if (
        isinstance(answer, BaseModel)
        and shape
        and type(answer) is not shape
        and type(answer).__name__ == shape.__name__
    ):
        # Replay found another class of the same name, made by another call of the same function.
        return shape.model_validate(answer, from_attributes=True, by_name=True)
    return answer


@lru_cache(maxsize=256)
def _parameters(method: Callable[..., Any]) -> tuple[str, ...]:
    """The names of a `call`'s arguments by position. Those that it takes as `*args` are in CrewAI's order."""
    parameters = [*inspect.signature(method).parameters.values()][1:]
    named = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return (*named, *(name for name in _PARAMETERS[len(named) :] if name not in named))


def _own_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """What a custom model takes beyond CrewAI's arguments, such as a system prompt."""
    return {name: value for name, value in given.items() if name not in _PARAMETERS}


def _may_stream(llm: Any) -> bool:
    """False is the default of `stream`, and counts only where someone has set it. An interceptor would see a stream."""
    refused = "stream" in llm.model_fields_set or id(llm) in (_call_stream_override_var.get() or {})
    return not refused and not getattr(llm, "interceptor", None)


class _Listener:
    """Listens to CrewAI's events during one model call."""

    def __init__(self, parent: Scope, llm: Any) -> None:
        self.meter = model_usage.Meter(llm)
        self._parent = parent

    def hear(self, _: Any, event: Any) -> None:
        call = current_scope.get()
        # A function that the model runs may make model calls of its own.
        if not isinstance(call, ModelCall) or call.parent is not self._parent:
            return
        if isinstance(event, LLMStreamChunkEvent):
            # The pieces of a tool call are its arguments, which stay out of events.
            call.stream("" if event.tool_call else event.chunk)
        elif isinstance(event, LLMCallCompletedEvent):
            self.meter.hear(event.usage)


def _as_tool(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that the provider class calls by itself is a tool like any other."""
    if belongs_to_tool(function):
        return as_wrapped(function)
    # CrewAI's own, such as the one that hands in an agent's plan, only pass their arguments back.
    if str(getattr(function, "__module__", "")).startswith("crewai."):
        return function

    def seam(scope: Scope, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Procedure[Any]:
        scope.run.limits.require_allowed(scope, name)
        declared = call_policy_of(function)
        call_policy = declared or CallPolicy("read" if name in scope.run.read_only_tools else "effect")
        call_policy = scope.run.limits.with_gate(call_policy, name)
        if call_policy is declared:
            return (yield partial(original, *args, **kwargs))
        return (yield from tool_call(scope, name, call_policy, original, args, kwargs, declared and function))

    return wrapped(function, seam)


def _as_if_asked(llm: Any, given: dict[str, Any], wants_chunks: bool, record: Record) -> None:
    """Restore what a replayed call had changed besides giving its answer: counters and chunks."""
    model_usage.restore(llm, record)
    # Only the LiteLLM class reports to an agent's own counters, and not for structured output.
    if isinstance(llm, LLM) and not given.get("response_model"):
        for callback in given.get("callbacks") or ():
            if isinstance(callback, TokenCalcHandler):
                callback.log_success_event({}, {"usage": model_usage.reported(record)}, 0, 0)
    if wants_chunks and isinstance(text := record.body.get("result"), str):
        with llm_call_context():
            llm._emit_stream_chunk_event(text, from_task=given.get("from_task"), from_agent=given.get("from_agent"))
