"""`call` and `acall` of every model class. No hook can supply an answer, so the methods themselves are wrapped."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from crewai.events.stream_context import add_stream_sink, reset_stream_sinks
from crewai.events.types.llm_events import LLMStreamChunkEvent
from crewai.llms.base_llm import BaseLLM, call_stream_override, llm_call_context
from crewai.types.usage_metrics import UsageMetrics
from crewai.utilities.rpm_controller import RPMController
from pydantic import BaseModel

from crewledger.flows.job import Usage
from crewledger.flows.replay.conduct import Conduct, conduct_of
from crewledger.flows.replay.effects import tool_call
from crewledger.flows.replay.models import ModelCall, model_call
from crewledger.flows.replay.prompts import fingerprint
from crewledger.flows.replay.run import label
from crewledger.flows.replay.scope import Scope, current_scope
from crewledger.flows.seams.patching import around_overrides, instead, require_private, wrapped
from crewledger.flows.seams.tool_calls import as_wrapped, belongs_to_tool
from crewledger.flows.store.records import Record
from crewledger.receipts import codec
from crewledger.receipts.procedure import Procedure

_PARAMETERS = tuple(inspect.signature(BaseLLM.call).parameters)[1:]
_SHORTEST_KEY = 8
#: What provider classes keep of one call to send with the next.
_KEPT = ("_previous_thinking_blocks", "_last_response_id", "_last_reasoning_items")


def install() -> None:
    require_private(BaseLLM, "_token_usage")
    require_private(RPMController, "_current_rpm")
    around_overrides(BaseLLM, ("call", "acall"), _call)
    instead(BaseLLM, "_track_token_usage_internal", _count_tokens)


def _call(scope: Scope | None, original: Callable[..., Any], llm: Any, /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    if scope is None or scope.unrecorded or isinstance(scope, ModelCall):
        if scope:
            scope.check()
            if scope.unrecorded:
                scope.run.limits.check_spending(scope, str(llm.model))
        return (yield partial(original, llm, *args, **kwargs))

    given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    if functions := given.get("available_functions"):
        functions = {name: _as_tool(name, function) for name, function in functions.items()}
        args = tuple(functions if name == "available_functions" else given[name] for name in _PARAMETERS[: len(args)])
        kwargs = {name: functions if name == "available_functions" else value for name, value in kwargs.items()}
    if isinstance(key := getattr(llm, "api_key", None), str) and len(key) >= _SHORTEST_KEY:
        scope.run.secrets.add(key)
    shape, agent = given.get("response_model"), given.get("from_agent")
    before = _totals(llm)
    wants_chunks = "stream" in vars(llm) and bool(llm._effective_stream())

    def ask() -> Any:
        return original(llm, *args, **kwargs)

    def count(call: ModelCall) -> None:
        # A custom model may keep its own totals and never report a single call.
        if not call.usage:
            call.usage.update({name: total - before[name] for name, total in _totals(llm).items()})
        private = getattr(llm, "__pydantic_private__", None) or {}
        call.kept = {name: codec.encode(private[name], stand_in=str) for name in _KEPT if private.get(name)}

    # Providers treat a streamed call with a schema or with functions to run differently, so those are left alone.
    streaming = scope.run.job.stream and not shape and not functions
    sink = add_stream_sink(_stream) if not _in_model_call(scope) else None
    try:
        with call_stream_override(llm, True) if streaming else nullcontext():
            answer = yield from model_call(
                scope,
                str(llm.model),
                fingerprint([*_texts(given.get("messages")), getattr(shape, "__name__", "")], hint=str(llm.model)),
                ask,
                agent={"agent_role": label(agent.role), "agent_id": str(agent.id)} if agent else {},
                runs_tools=bool(functions),
                on_answer=count,
                on_replay=partial(_as_if_asked, llm, given, wants_chunks),
            )
    finally:
        if sink:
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


def _in_model_call(scope: Scope) -> bool:
    return any(isinstance(outer, ModelCall) for outer in scope.lineage())


def _stream(_: Any, event: Any) -> None:
    # The pieces of a tool call are its arguments, which stay out of events.
    if isinstance(event, LLMStreamChunkEvent) and isinstance(call := current_scope.get(), ModelCall):
        call.stream("" if event.tool_call else event.chunk)


def _as_tool(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that the provider class calls by itself is a tool like any other."""
    if belongs_to_tool(function):
        return as_wrapped(function)
    # CrewAI's own, such as the one that hands in an agent's plan, only pass their arguments back.
    if str(getattr(function, "__module__", "")).startswith("crewai."):
        return function

    def seam(scope: Scope, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Procedure[Any]:
        scope.run.limits.require_allowed(scope, name)
        declared = conduct_of(function)
        conduct = declared or Conduct("read" if name in scope.run.read_only_tools else "effect")
        conduct = scope.run.limits.with_gate(conduct, name)
        if conduct is declared:
            return (yield partial(original, *args, **kwargs))
        return (yield from tool_call(scope, name, conduct, original, args, kwargs, declared and function))

    return wrapped(function, seam)


def _texts(messages: Any) -> list[str]:
    """What was said. The ids of tool calls are the provider's, and some providers make them up anew."""
    if not isinstance(messages, list):
        return [str(messages)]
    texts = []
    for message in messages:
        fields = message if isinstance(message, dict) else {"content": message}
        content = fields.get("content")
        texts += [str(fields.get("role")), content if isinstance(content, str) else json.dumps(content, default=str)]
        texts += [str(call.get("function")) for call in fields.get("tool_calls") or () if isinstance(call, dict)]
    return texts


def _count_tokens(scope: Scope, original: Callable[..., None], llm: BaseLLM, usage_data: dict[str, Any]) -> None:
    original(llm, usage_data)
    if metrics := UsageMetrics.from_provider_dict(usage_data):
        counts = {name: getattr(metrics, name) for name in Usage.model_fields}
        with scope.run.lock:
            if isinstance(scope, ModelCall):
                scope.usage.update(counts)
            else:
                scope.run.job.usage.add(counts)
                scope.run.limits.charge(str(llm.model), counts)


def _totals(llm: BaseLLM) -> dict[str, int]:
    # A model that never ran BaseLLM's constructor has no totals.
    summary = llm.get_token_usage_summary() if getattr(llm, "__pydantic_private__", None) else None
    return {name: getattr(summary, name, 0) for name in Usage.model_fields}


def _as_if_asked(llm: Any, given: dict[str, Any], wants_chunks: bool, record: Record) -> None:
    """Leave what the call left besides its answer, so that code around it sees an uninterrupted run."""
    for name, count in record.body.get("usage", {}).items():
        llm._token_usage[name] = llm._token_usage.get(name, 0) + count
    for name, tree in record.body.get("kept", {}).items():
        setattr(llm, name, codec.decode(tree))
    if wants_chunks and isinstance(text := record.body.get("result"), str):
        with llm_call_context():
            llm._emit_stream_chunk_event(text, from_task=given.get("from_task"), from_agent=given.get("from_agent"))
    # The provider saw no request, so `max_rpm` need not slow the replay down.
    if limiter := getattr(given.get("from_agent"), "_rpm_controller", None):
        limiter._current_rpm = max(0, limiter._current_rpm - 1)
