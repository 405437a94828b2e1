"""The registry of a CrewAI project that has none of its own: the crews and Flows in the working directory."""

from __future__ import annotations

import importlib
import logging
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import tomli

from crewledger.flows.model.errors import RegistryError
from crewledger.flows.registry.project.importing import without_running
from crewledger.flows.registry.project.sources import Source, reachable, read_sources
from crewledger.flows.registry.project.templates import KINDS, load_template

log = logging.getLogger("crewledger")

REFERENCE = f"{__name__}:registry"


def find_project() -> str | None:
    """The registry to use when none is named, if `[tool.crewai]` says that this folder is a CrewAI project."""
    return REFERENCE if _kind(_pyproject()) else None


def search_project() -> str:
    """The same for any folder whose code defines a crew or a Flow. If none does, the error says what was looked for."""
    if not find_project():
        _targets(read_sources(Path.cwd()), _pyproject())
    return REFERENCE


def crew_ids_in_sources() -> list[str]:
    """What `search_project` would serve from a folder without `[tool.crewai]`, found without importing anything."""
    pyproject = _pyproject()
    return _crew_ids(_defined(read_sources(Path.cwd()), pyproject), _name(pyproject))


def registry() -> dict[str, Any]:
    """The project's crew or Flow under the project's name. Where it has several, each goes by its own name."""
    from dotenv import load_dotenv

    root, pyproject = Path.cwd(), _pyproject()
    name, sources = _name(pyproject), read_sources(root)
    load_dotenv(root / ".env", encoding="utf-8-sig")
    sys.path[:0] = [str(folder) for folder in (root / "src", root) if str(folder) not in sys.path]
    with without_running(sources):
        if kind := _kind(pyproject):
            return load_template(kind, name, root, pyproject)
        return _import_targets(_targets(sources, pyproject), name, root)


def _targets(sources: list[Source], pyproject: dict[str, Any]) -> list[tuple[Source, str]]:
    if own := next(filter(Source.has_registry, sources), None):
        raise RegistryError(f"{own.path} seems to have a registry; name it, as in {own.module}:registry")
    if found := _defined(sources, pyproject):
        return found
    raise RegistryError(
        f"{Path.cwd()} has no [tool.crewai] in a pyproject.toml, and none of its {len(sources)} Python files defines, "
        "at its top level and before any kickoff() or input(), a @CrewBase class, a Flow class, a Crew, or a function "
        "without arguments that returns a Crew"
    )


def _defined(sources: list[Source], pyproject: dict[str, Any]) -> list[tuple[Source, str]]:
    """The crews and Flows that the project's `[project.scripts]` use, or failing that all of them."""
    scripts = [str(script).partition(":")[0] for script in _metadata(pyproject).get("scripts", {}).values()]
    for group in (reachable(sources, scripts), sources):
        if found := [(source, name) for source in group for name in source.targets()]:
            return found
    return []


def _crew_ids(targets: list[tuple[Source, str]], project: str) -> list[str]:
    if len(targets) == 1:
        return [project]
    uses = Counter(name for _, name in targets)
    return [name if uses[name] == 1 else f"{source.module}.{name}" for source, name in targets]


def _import_targets(targets: list[tuple[Source, str]], project: str, root: Path) -> dict[str, Any]:
    """One file that cannot be imported, such as an old experiment, does not keep the others from being served."""
    found, faults = {}, {}
    for crew_id, (source, name) in zip(_crew_ids(targets, project), targets, strict=True):
        try:
            if source.path not in faults:
                found[crew_id] = getattr(_import(source, root), name)
        except (Exception, SystemExit) as error:
            faults[source.path] = f"{source.path.relative_to(root)} cannot be served: {type(error).__name__}: {error}"
    if not found:
        raise RegistryError("; ".join(faults.values()))
    for fault in faults.values():
        log.warning("%s", fault)
    return found


def _import(source: Source, root: Path) -> Any:
    # A script imports its neighbours by their bare names, and a package may be at any depth.
    folders = [str(folder) for folder in source.path.parents if folder.is_relative_to(root)]
    sys.path += [folder for folder in reversed(folders) if folder not in sys.path]
    module = importlib.import_module(source.module)
    if not (module.__file__ and source.path.samefile(module.__file__)):
        raise ImportError(f"another module has the name {source.module}")
    return module


def _kind(pyproject: dict[str, Any]) -> str | None:
    kind = pyproject.get("tool", {}).get("crewai", {}).get("type")
    return str(kind) if kind in KINDS else None


def _name(pyproject: dict[str, Any]) -> str:
    return _metadata(pyproject).get("name") or Path.cwd().name


def _metadata(pyproject: dict[str, Any]) -> dict[str, Any]:
    return pyproject.get("project") or pyproject.get("tool", {}).get("poetry") or {}


def _pyproject() -> dict[str, Any]:
    try:
        return tomli.loads(Path("pyproject.toml").read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise RegistryError(f"no registry is named, and pyproject.toml cannot be read to find one: {error}") from None
