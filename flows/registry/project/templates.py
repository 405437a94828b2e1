"""The kinds of project that `crewai create` makes, and that say so in `[tool.crewai]`."""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from crewledger.flows.declarations import resumable
from crewledger.flows.model.errors import InvalidRequest, RegistryError

KINDS = ("crew", "flow", "agent")


def load_template(kind: str, name: str, root: Path, pyproject: dict[str, Any]) -> dict[str, Any]:
    from crewai import Flow
    from crewai_core.project import configured_project_definition

    if kind == "agent":
        # A fault in the project shows at start-up, and not in the first job.
        _agent_flow(root)
        return {name: partial(_agent_flow, root)}
    if definition := configured_project_definition(kind, pyproject_data=pyproject, project_root=root):
        return {name: partial(Flow.from_declaration, path=definition) if kind == "flow" else _crew_factory(definition)}
    package = re.sub(r"[^a-z0-9_]", "", re.sub("[ -]", "_", name.lower()))
    module = importlib.import_module(f"{package}.{'main' if kind == 'flow' else 'crew'}")
    classes = [
        found
        for found in dict.fromkeys(value for _, value in inspect.getmembers(module, inspect.isclass))
        if (issubclass(found, Flow) if kind == "flow" else getattr(found, "is_crew_class", False))
        and found.__module__.partition(".")[0] == module.__name__.partition(".")[0]
    ]
    if not classes:
        raise RegistryError(f"{module.__name__} has no {'Flow' if kind == 'flow' else '@CrewBase'} class")
    return {name: classes[0]} if len(classes) == 1 else {found.__name__: found for found in classes}


def _crew_factory(definition: Path) -> Callable[[], Any]:
    from crewai.project.crew_loader import load_crew

    def build() -> Any:
        crew, defaults = load_crew(definition)

        @resumable
        def default_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
            return {**defaults, **inputs}

        if defaults:
            crew.before_kickoff_callbacks.insert(0, default_inputs)
        return crew

    return build


def _agent_flow(root: Path) -> Any:
    """A job runs a crew or a Flow, so a standalone agent becomes a Flow of one step."""
    from crewai import project
    from crewai.flow.flow import Flow, start

    if not hasattr(project, "load_agent_project"):
        raise RegistryError("this is an agent project, which the installed CrewAI is too old to load; upgrade CrewAI")
    agent = project.load_agent_project(root)

    class AgentFlow(Flow):  # type: ignore[type-arg]
        @start()
        def answer(self) -> Any:
            if not (messages := self.state.get("messages")) or not isinstance(messages, str | list):
                raise InvalidRequest('an agent needs the input "messages": a text, or a list of messages')
            return agent.kickoff(messages)

    return AgentFlow()
