"""Reads a project's Python files, without running them, to find its crews and Flows and where its scripts run them."""

from __future__ import annotations

import ast
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

KICKOFFS = ("kickoff", "kickoff_async", "kickoff_for_each", "kickoff_for_each_async", "akickoff", "akickoff_for_each")
_SKIPPED_FOLDERS = {"tests", "test", "docs", "build", "dist", "node_modules", "site-packages", "__pycache__"}
#: Keeps the search short in a folder that is no project, such as a home folder.
_MAX_FOLDERS = _MAX_FILES = 2000
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass
class Source:
    path: Path
    module: str
    tree: ast.Module
    #: How many of its top-level statements come before the first that runs a crew or asks at the terminal.
    safe_statements: int

    @property
    def is_script(self) -> bool:
        return self.safe_statements < len(self.tree.body)

    def targets(self) -> list[str]:
        """The names of the crews and Flows that it defines."""
        if not any(name.partition(".")[0] == "crewai" for name in self.imports()):
            return []
        return list(dict.fromkeys(filter(None, map(_target_name, self.tree.body[: self.safe_statements]))))

    def has_registry(self) -> bool:
        """Whether it seems to hold a registry, whose policies a crew that is served by itself would not have."""
        mappings = (_assigned_name(node) for node in self.tree.body if isinstance(getattr(node, "value", 0), ast.Dict))
        imports = set(self.imports())
        return "crewledger.flows.Entry" in imports or ("crewledger.flows" in imports and "registry" in mappings)

    def imports(self) -> Iterator[str]:
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module or ""
                yield from (f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names)


def read_sources(root: Path) -> list[Source]:
    sources = []
    for path in islice(_python_files(root), _MAX_FILES):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(path.read_bytes(), path)
        except (OSError, SyntaxError, ValueError, RecursionError):
            continue
        sources.append(Source(path, _module_name(path, root), tree, len(tree.body)))
    running = _names_that_run(sources)
    for source in sources:
        runs = (index for index, node in enumerate(source.tree.body) if not running.isdisjoint(_called_on_import(node)))
        source.safe_statements = next(runs, source.safe_statements)
    return sources


def reachable(sources: list[Source], modules: Iterable[str]) -> list[Source]:
    """These modules and all that they import. A relative import is matched by the end of a module's name."""
    found: dict[Path, Source] = {}
    wanted = set(modules)
    while wanted:
        new = [
            source
            for source in sources
            if source.path not in found and any(f".{source.module}".endswith(f".{name}") for name in wanted)
        ]
        found.update((source.path, source) for source in new)
        wanted = {name.removeprefix("src.") for source in new for name in source.imports()}
    return list(found.values())


def _python_files(root: Path) -> Iterator[Path]:
    for folder, inside, files in islice(os.walk(root), _MAX_FOLDERS):
        if "pyvenv.cfg" in files or "conda-meta" in inside:
            inside.clear()
            continue
        inside[:] = sorted(name for name in inside if "." not in name and name not in _SKIPPED_FOLDERS)
        for name in sorted(files):
            if name.endswith(".py") and name.count(".") == 1 and not name.startswith(("test_", "conftest.")):
                yield Path(folder, name)


def _module_name(path: Path, root: Path) -> str:
    parts = path.relative_to(root).with_suffix("").parts
    if "src" in parts[:-1]:
        depth = parts.index("src") + 1
        if not root.joinpath(*parts[:depth], "__init__.py").exists():
            parts = parts[depth:]
    return ".".join(parts).removesuffix(".__init__")


def _target_name(node: ast.stmt) -> str | None:
    if isinstance(node, ast.ClassDef):
        steps = (step for step in node.body if isinstance(step, _FUNCTIONS))
        is_flow = node.bases and any("start" in map(_last_name, step.decorator_list) for step in steps)
        return node.name if is_flow or "CrewBase" in map(_last_name, node.decorator_list) else None
    if isinstance(node, ast.FunctionDef):
        return node.name if _is_crew_factory(node) else None
    return _assigned_name(node) if _builds_crew(node) else None


def _is_crew_factory(function: ast.FunctionDef) -> bool:
    """Whether it needs no argument, and returns a crew that it has not run."""
    takes, nodes = function.args, list(ast.walk(function))
    if len(takes.posonlyargs + takes.args) > len(takes.defaults) or None in takes.kw_defaults:
        return False
    crews = {_assigned_name(node) for node in nodes if _builds_crew(node)} - {None}
    returns = (node for node in function.body if isinstance(node, ast.Return))
    returns_crew = any(_builds_crew(node) or getattr(node.value, "id", None) in crews for node in returns)
    return returns_crew and _called(function).isdisjoint(KICKOFFS)


def _names_that_run(sources: list[Source]) -> set[str]:
    """The kickoff methods, `input`, and the project's functions that lead to one of those, each by its bare name."""
    nodes = (node for source in sources for node in ast.walk(source.tree))
    calls = [(node.name, _called(node)) for node in nodes if isinstance(node, _FUNCTIONS)]
    running = {*KICKOFFS, "input"}
    while more := {name for name, called in calls if name not in running and called & running}:
        running |= more
    return running


def _called_on_import(node: ast.AST) -> Iterator[str | None]:
    if isinstance(node, ast.Call):
        yield _last_name(node)
    if isinstance(node, ast.If) and ast.unparse(node.test) in ("__name__ == '__main__'", "'__main__' == __name__"):
        parts: Iterable[ast.AST] = node.orelse
    else:
        parts = () if isinstance(node, (*_FUNCTIONS, ast.Lambda)) else ast.iter_child_nodes(node)
    for part in parts:
        yield from _called_on_import(part)


def _called(function: ast.AST) -> set[str | None]:
    return {_last_name(node) for node in ast.walk(function) if isinstance(node, ast.Call)}


def _builds_crew(node: ast.AST) -> bool:
    value = node.value if isinstance(node, ast.Assign | ast.AnnAssign | ast.Return) else None
    return isinstance(value, ast.Call) and _last_name(value) == "Crew"


def _assigned_name(node: ast.AST) -> str | None:
    return getattr(node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None), "id", None)


def _last_name(node: ast.expr) -> str | None:
    """`c` for each of `c`, `a.b.c` and `a.b.c()`."""
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", None) or getattr(node, "id", None)
