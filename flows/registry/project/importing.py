"""Imports a project's modules without running its crews, although many scripts have no `if __name__` guard."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn

from crewledger.flows.registry.project.sources import KICKOFFS, Source


class RunsOnImport(SystemExit):
    """It ends the import as `sys.exit` would, so that the script's `except Exception` does not carry on."""


@contextmanager
def without_running(sources: list[Source]) -> Iterator[None]:
    """A script is imported up to the statement that runs it. A kickoff that the source did not show is refused."""
    from unittest.mock import patch

    from crewai import Agent, Crew, Flow

    finder = _ScriptFinder({source.path.resolve(): source for source in sources if source.is_script})
    with ExitStack() as undo:
        sys.meta_path.insert(0, finder)
        undo.callback(sys.meta_path.remove, finder)
        for kind in (Agent, Crew, Flow):
            for name in KICKOFFS:
                if hasattr(kind, name):
                    undo.enter_context(patch.object(kind, name, _refuse))
        yield


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise RunsOnImport('importing it calls kickoff(); put that call under `if __name__ == "__main__":`')


class _ScriptFinder:
    def __init__(self, scripts: dict[Path, Source]) -> None:
        self._scripts = scripts

    def find_spec(self, name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if not (spec and spec.origin and (script := self._scripts.get(Path(spec.origin).resolve()))):
            return None
        spec.loader = _ScriptLoader(name, script)
        return spec


class _ScriptLoader(SourceFileLoader):
    def __init__(self, name: str, script: Source) -> None:
        super().__init__(name, str(script.path))
        self._tree = ast.Module(script.tree.body[: script.safe_statements], [])

    def get_code(self, fullname: str) -> CodeType:
        # The inherited method would cache the shortened code, and Python would later take that for the whole script.
        return compile(self._tree, self.path, "exec", dont_inherit=True)
