"""The objects that the user's code can reach and keep data in, so that skipping it leaves their fields as it did."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from crewai import Crew, Task
from crewai.agents.agent_builder.base_agent import BaseAgent
from crewai.tools.base_tool import BaseTool

from crewledger.flows.replay.held_fields import attributes, holders_for
from crewledger.flows.replay.scope import Scope
from crewledger.flows.replay.writes import Holder, is_the_users

Named = Iterable[tuple[str, Any]]

#: What a callback may change in order to steer the rest of its crew.
_STEERED_BY: dict[type, tuple[str, ...]] = {
    Crew: ("agents", "tasks"),
    Task: ("description", "expected_output", "_original_description", "_original_expected_output", "agent", "tools"),
    BaseAgent: ("role", "goal", "backstory", "_original_role", "_original_goal", "_original_backstory", "llm", "tools"),
}
_KINDS = frozenset({BaseTool, *_STEERED_BY})
_OF_EVERY_TOOL = frozenset({*BaseTool.model_fields, *BaseTool.__private_attributes__})


def of_tool(scope: Scope, tool: Any, function: Any) -> tuple[Holder, ...]:
    """The tool, and the object of the method that it was made from."""
    owner = getattr(inspect.unwrap(function, stop=inspect.ismethod), "__self__", None)
    return _holders(scope, _tools([(type(tool).__name__, tool)]) | _if_the_users(owner))


def of_flow(scope: Scope, flow: Any, steps: Iterable[Any]) -> tuple[Holder, ...]:
    """Not its tasks and agents: a step kicks those off, and CrewAI then changes them in ways of its own."""
    return _holders(scope, _tools(_in_reach(flow, steps)))


def of_callback(scope: Scope, owner: Any, function: Any) -> tuple[Holder, ...]:
    owner = function if owner is None and not inspect.isroutine(function) else owner
    found = dict(_objects(_in_reach(owner, [function]), set()))
    # A @CrewBase class has a holder of its own.
    return _holders(scope, found | ({} if hasattr(type(owner), "is_crew_class") else _if_the_users(owner)))


def _holders(scope: Scope, subjects: dict[str, Any]) -> tuple[Holder, ...]:
    return holders_for(scope, subjects, _fields, lambda subject: _kind(subject) in _STEERED_BY)


def _if_the_users(owner: Any) -> dict[str, Any]:
    return {type(owner).__name__: owner} if owner is not None and is_the_users(type(owner), None) else {}


def _in_reach(owner: Any, functions: Iterable[Any]) -> Named:
    """The attributes of the code's object, the globals of its module, and its closures."""
    named = [(f"self.{name}", value) for name, value in (vars(type(owner)) | attributes(owner)).items()]
    plain = [function for function in map(inspect.unwrap, functions) if hasattr(function, "__code__")]
    for module in dict.fromkeys(function.__module__ for function in plain):
        named += getattr(sys.modules.get(module), "__dict__", {}).copy().items()
    for function in plain:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            # A variable may not have been assigned yet.
            with suppress(ValueError):
                named.append((name, cell.cell_contents))
    return named


def _tools(named: Named) -> dict[str, Any]:
    return {label: value for label, value in _objects(named, set()) if _kind(value) is BaseTool}


def _objects(named: Named, seen: set[int]) -> Iterator[tuple[str, Any]]:
    for label, value in named:
        if type(value) in (list, tuple):
            if value and _kind(value[0]):
                yield from _objects(((f"{label}[{index}]", item) for index, item in enumerate(value)), seen)
        elif (kind := _kind(value)) and id(value) not in seen:
            seen.add(id(value))
            # CrewAI's own tools keep only their connections and caches.
            if kind is not BaseTool or type(value).__module__.partition(".")[0] not in ("crewai", "crewai_tools"):
                yield label, value
                yield from _objects(((f"{label}.{name}", member) for name, member in _fields(value).items()), seen)


def _fields(subject: Any) -> dict[str, Any]:
    held, kind = attributes(subject), _kind(subject)
    if kind in _STEERED_BY:
        return {name: held[name] for name in _STEERED_BY[kind] if name in held}
    return {
        name: held[name]
        for name in sorted(held.keys() - (_OF_EVERY_TOOL if kind else ()))
        # A cached property is worked out again when it is missing.
        if "crewledger" not in name and not isinstance(vars(type(subject)).get(name), cached_property)
    }


def _kind(value: Any) -> Any:
    # Not `isinstance`, which wakes a lazy proxy among the user's globals.
    return next(filter(_KINDS.__contains__, type(value).__mro__), None)
