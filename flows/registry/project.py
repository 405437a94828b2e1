"""The registry of a stock CrewAI project, which has none of its own: what `crewai create` made in this folder."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tomli

from crewledger.flows.declarations import resumable
from crewledger.flows.model.errors import RegistryError

REFERENCE = f"{__name__}:registry"


def find_project() -> str | None:
    """The registry to use when none is named, if the working directory is a CrewAI project."""
    return REFERENCE if _pyproject().get("tool", {}).get("crewai", {}).get("type") in ("crew", "flow") else None


def registry() -> dict[str, Any]:
    """The project's crew or Flow under the project's name. Where it has several, each goes by its class name."""
    from crewai import Flow
    from crewai_core.project import configured_project_definition, normalize_package_name
    from dotenv import load_dotenv

    root, pyproject = Path.cwd(), _pyproject()
    kind, name = pyproject["tool"]["crewai"]["type"], pyproject.get("project", {}).get("name") or root.name
    load_dotenv(root / ".env", encoding="utf-8-sig")
    sys.path[:0] = [str(folder) for folder in (root / "src", root) if str(folder) not in sys.path]
    if definition := configured_project_definition(kind, pyproject_data=pyproject, project_root=root):
        return {name: partial(Flow.from_declaration, path=definition) if kind == "flow" else _declared_crew(definition)}
    module = importlib.import_module(f"{normalize_package_name(name)}.{'main' if kind == 'flow' else 'crew'}")
    classes = [
        found
        for found in dict.fromkeys(value for _, value in inspect.getmembers(module, inspect.isclass))
        if (issubclass(found, Flow) if kind == "flow" else getattr(found, "is_crew_class", False))
        and found.__module__.partition(".")[0] == module.__name__.partition(".")[0]
    ]
    if not classes:
        raise RegistryError(f"{module.__name__} has no {'Flow' if kind == 'flow' else '@CrewBase'} class")
    return {name: classes[0]} if len(classes) == 1 else {found.__name__: found for found in classes}


def _declared_crew(definition: Path) -> Callable[[], Any]:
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


def _pyproject() -> dict[str, Any]:
    try:
        return tomli.loads(Path("pyproject.toml").read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise RegistryError(f"no registry is named, and pyproject.toml cannot be read to find one: {error}") from None
