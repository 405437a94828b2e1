"""Records the body of every tool. CrewAI's validation and usage limits run before it, on replay too."""

from __future__ import annotations

import types
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from crewai.skills.tool import LoadSkillTool
from crewai.tools.agent_tools.base_agent_tools import BaseAgentTool
from crewai.tools.agent_tools.deferred_tool_result_reader import DeferredToolResultReader
from crewai.tools.base_tool import BaseTool, Tool
from crewai.tools.memory_tools import RememberTool
from crewai.tools.structured_tool import CrewStructuredTool
from crewai.tools.tool_usage import ToolUsage
from crewai.utilities.string_utils import sanitize_tool_name

from crewledger.flows.engine.call_policy import MARK, CallPolicy, call_policy_of
from crewledger.flows.engine.calls import containers, recorded
from crewledger.flows.engine.calls.effects import tool_call
from crewledger.flows.engine.contact.facts import UNDECLARED, Contact
from crewledger.flows.engine.contact.noting import note_outside_job
from crewledger.flows.engine.matching.prompts import fingerprint
from crewledger.flows.engine.scopes.run import gated_in_some_run
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.model.errors import NoRunInScope
from crewledger.flows.seams.patching import around, around_overrides, instead, is_wrapped, require_private, wrapped
from crewledger.flows.seams.required.mcp_tools import McpToolError, as_failure, shown_name
from crewledger.flows.seams.required.read_only_tools import only_reads
from crewledger.receipts.support.procedure import Procedure

# These tools run again on replay: they only make calls that have their own records, or set up the agent.
_ALWAYS_ENTERED = (BaseAgentTool, LoadSkillTool, RememberTool)

#: What tools raised while one text-mode request of the model was being served.
_request: ContextVar[tuple[Scope, dict[int, Exception]] | None] = ContextVar("crewledger_request", default=None)


def install() -> None:
    require_private(CrewStructuredTool, "_original_tool")
    # Tool.run calls its function directly. BaseTool.run does the same by way of _run.
    instead(Tool, "run", lambda scope, original, /, *args, **kwargs: BaseTool.run(*args, **kwargs))
    around(Tool, "run", _outside_job, always=True)
    around(BaseTool, "run", partial(_whole_call, "_run"), always=True)
    around(BaseTool, "arun", partial(_whole_call, "_arun"), always=True)
    around_overrides(BaseTool, ("_run", "_arun", "run", "arun"), _body, spare=(Tool.arun,))
    around(CrewStructuredTool, ("invoke", "ainvoke"), _structured)
    around(ToolUsage, ("use", "ause"), _serve_request)


def belongs_to_tool(function: Callable[..., Any]) -> bool:
    """Whether it is a method of a tool that is recorded as that tool's call."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, BaseTool) and isinstance(function, types.MethodType):
        return function.__name__ == "arun" or is_wrapped(as_wrapped(function))
    return isinstance(owner, CrewStructuredTool)


def as_wrapped(method: Any) -> Callable[..., Any]:
    """A tool's method may have been looked up at import, before this seam was in place."""
    current: Callable[..., Any] = getattr(method.__self__, method.__name__, method)
    return current


def _outside_job(
    scope: Scope | None, original: Callable[..., Any], tool: Any, /, *args: Any, **kwargs: Any
) -> Procedure[Any]:
    if scope is None:
        _off_the_record(None, tool, tool.func)
    return (yield partial(original, tool, *args, **kwargs))


def _whole_call(
    name: str, scope: Scope | None, original: Callable[..., Any], tool: Any, /, *args: Any, **kwargs: Any
) -> Procedure[Any]:
    """A body that is a static method, say, or was assigned later, has no wrapper. The call around it is recorded."""
    body = getattr(tool, name)
    if is_wrapped(body) or getattr(body, "__func__", None) is vars(BaseTool)[name]:
        return (yield partial(original, tool, *args, **kwargs))
    return (yield from _body(scope, original, tool, *args, **kwargs))


def _body(scope: Scope | None, original: Callable[..., Any], tool: Any, /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    plain = original.__qualname__ in ("Tool._run", "Tool._arun") and isinstance(tool, Tool)
    if scope is None or scope.unrecorded or scope.subject is tool:
        if scope is None or scope.subject is not tool:
            _off_the_record(scope, tool, original)
        return (yield partial(original, tool, *args, **kwargs))
    return (yield from _call(scope, tool, tool.func if plain else types.MethodType(original, tool), *args, **kwargs))


def _off_the_record(scope: Scope | None, tool: Any, function: Callable[..., Any]) -> None:
    """A tool is about to run where it gets no receipt, and so could spend no approval."""
    call_policy = _call_policy(scope, tool, function)
    if call_policy.approval or (scope is None and gated_in_some_run(*_names(tool))):
        raise NoRunInScope(f"the tool {shown_name(tool)!r} needs approval, and was called where no job can ask for one")
    if scope:
        _require_allowed(scope, tool)
    elif call_policy.kind != "read":
        # Code may be `@resumable` on the strength of this tool's receipt.
        note_outside_job(Contact("thread", f"call the tool {shown_name(tool)!r} with no receipt"), overrules=True)


def _require_allowed(scope: Scope, tool: Any) -> None:
    # CrewAI's reader of long results only gives back what an allowed tool returned.
    if scope.run.limits.policy.allowed_tools is not None and not isinstance(tool, DeferredToolResultReader):
        scope.run.limits.require_allowed(scope, shown_name(tool), *_names(tool))


def _call(scope: Scope, tool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    request = _request.get()
    errors = request[1] if request and request[0] is scope else {}
    if id(tool) in errors:
        raise errors[id(tool)]
    _require_allowed(scope, tool)
    call_policy = _call_policy(scope, tool, function)
    try:
        if call_policy.kind != "resumable":
            return (yield from tool_call(scope, shown_name(tool), call_policy, function, args, kwargs, tool))
        asked = fingerprint([repr(args), repr(sorted(kwargs.items()))])
        stem = f"{recorded.slug(tool.name)}.{asked.loose}"
        inner, record, _ = yield from containers.open_container(scope, "delegation", tool.name, stem, asked)
        inner.subject = tool
        return (yield from containers.enter_container(inner, record, partial(function, *args, **kwargs)))
    except McpToolError as error:
        return as_failure(tool, error)
    except Exception as error:
        if call_policy is not UNDECLARED or id(error) in scope.run.effect_errors:
            errors[id(tool)] = error
        raise


def _call_policy(scope: Scope | None, tool: Any, function: Callable[..., Any]) -> CallPolicy:
    call_policy = _own_call_policy(scope, tool, function)
    # A subclass with a `_run` of its own inherits none of its base's declarations, except the need for approval.
    for kind in type(tool).__mro__:
        call_policy = call_policy.keeping_gate_of(vars(kind).get(MARK))
    return scope.run.limits.with_gate(call_policy, *_names(tool)) if scope else call_policy


def _own_call_policy(scope: Scope | None, tool: Any, function: Callable[..., Any]) -> CallPolicy:
    if declared := _declared_on(tool) or call_policy_of(function) or call_policy_of(getattr(tool, "_run", None)):
        return declared
    if isinstance(tool, _ALWAYS_ENTERED) and function.__module__.startswith("crewai."):
        return CallPolicy("resumable")
    named = scope and not scope.run.read_only_tools.isdisjoint(_names(tool))
    return CallPolicy("read") if named or only_reads(type(tool), tool) else UNDECLARED


def _names(tool: Any) -> tuple[str, ...]:
    """The names by which a registry entry may refer to a tool, including the one that its MCP server gave it."""
    return tool.name, sanitize_tool_name(tool.name), type(tool).__name__, getattr(tool, "original_tool_name", tool.name)


def _declared_on(tool: Any) -> CallPolicy | None:
    """A declaration on a class does not hold for a subclass with a `_run` of its own, which may do anything."""
    call_policy, ancestry = call_policy_of(tool), type(tool).__mro__
    nearest = next((kind for kind in ancestry if MARK in vars(kind) or "_run" in vars(kind)), object)
    return None if call_policy is getattr(type(tool), MARK, None) and MARK not in vars(nearest) else call_policy


def _structured(scope: Scope, original: Callable[..., Any], tool: Any, /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    """A structured tool made straight from a function has no `_run` of a tool class to wrap."""
    if belongs_to_tool(tool.func):
        tool.func = as_wrapped(tool.func)
    elif not hasattr(tool.func, "crewledger_tool"):
        owner = tool._original_tool or tool
        function: Any = wrapped(tool.func, lambda scope, body, /, *a, **k: _call(scope, owner, body, *a, **k))
        function.crewledger_tool = True
        tool.func = function
    return (yield partial(original, tool, *args, **kwargs))


def _serve_request(scope: Scope, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    """In text mode CrewAI runs a raising tool six times over. If that is not safe, the repeats get its error."""
    request = _request.get()
    token = _request.set(request if request and request[0] is scope else (scope, {}))
    try:
        return (yield partial(original, *args, **kwargs))
    finally:
        _request.reset(token)
