"""The user's tool objects that a call can reach, so that skipping it leaves their fields as it did."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from crewai import Crew, Task
from crewai.agents.agent_builder.base_agent import BaseAgent
from crewai.tools.base_tool import BaseTool

from crewledger.flows.replay.scope import Scope
from crewledger.flows.replay.tool_fields import holders_for, own_fields
from crewledger.flows.replay.writes import Holder

_LEADS_TO_TOOLS = {BaseTool: (), BaseAgent: ("tools",), Task: ("tools",), Crew: ("agents", "tasks")}


def of_tool(scope: Scope, tool: Any) -> tuple[Holder, ...]:
    return _holders(scope, [(type(tool).__name__, tool)])


def of_code(scope: Scope, owner: Any, functions: Iterable[Any]) -> tuple[Holder, ...]:
    """The tools among the attributes of the code's object, the globals of its module, and its closures."""
    attributes = [vars(type(owner)), getattr(owner, "__dict__", {}), getattr(owner, "__pydantic_private__", None) or {}]
    named = [(f"self.{name}", value) for each in attributes for name, value in each.copy().items()]
    plain = [function for function in map(inspect.unwrap, functions) if hasattr(function, "__code__")]
    for module in dict.fromkeys(function.__module__ for function in plain):
        named += getattr(sys.modules.get(module), "__dict__", {}).copy().items()
    for function in plain:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            # A variable may not have been assigned yet.
            with suppress(ValueError):
                named.append((name, cell.cell_contents))
    return _holders(scope, named)


def _holders(scope: Scope, named: Iterable[tuple[str, Any]]) -> tuple[Holder, ...]:
    return holders_for(scope, dict(_tools(named, set())), BaseTool)


def _tools(named: Iterable[tuple[str, Any]], seen: set[int]) -> Iterator[tuple[str, Any]]:
    for label, value in named:
        if type(value) in (list, tuple):
            if value and _kind(value[0]):
                yield from _tools(((f"{label}[{index}]", item) for index, item in enumerate(value)), seen)
        elif (kind := _kind(value)) and id(value) not in seen:
            seen.add(id(value))
            members = {name: getattr(value, name) for name in _LEADS_TO_TOOLS[kind]}
            # CrewAI's own tools keep only their connections and caches.
            if kind is BaseTool and type(value).__module__.partition(".")[0] not in ("crewai", "crewai_tools"):
                members = own_fields(value, BaseTool)
                yield label, value
            yield from _tools(((f"{label}.{name}", member) for name, member in members.items()), seen)


def _kind(value: Any) -> Any:
    # Not `isinstance`, which wakes a lazy proxy among the user's globals.
    return next(filter(_LEADS_TO_TOOLS.__contains__, type(value).__mro__), None)
