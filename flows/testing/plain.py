"""Runs a sweep's target in plain CrewAI, with no job around it. Only ever called in a process of its own."""

from __future__ import annotations

import os
from typing import Any

from crewledger.flows import declarations
from crewledger.flows.engine.calls.results import describe
from crewledger.flows.model.errors import NoRunInScope
from crewledger.flows.registry.entries import Registry


def output_of(target: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The process ends with code 0 and no output if the target asks for what only a job has."""
    declarations.plain_run = True
    NoRunInScope.__init__ = lambda *_: os._exit(0)  # type: ignore[method-assign]
    built = Registry({"target": target}).build("target")
    built.stream = False
    if "message" in inputs and getattr(built, "_is_conversational_enabled", bool)():
        built._initialize_state(inputs)
        return describe(built.handle_turn(inputs["message"]))
    return describe(built.kickoff(inputs or None))
