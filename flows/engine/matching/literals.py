"""Where a text is written out whole in the user's Python or YAML files.

This tells an edit from data. A text that was built from data is written nowhere, and one that was chosen by data is
written at another place than the one chosen before.
"""

from __future__ import annotations

import ast
import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

from crewledger.flows.engine.users_code import newest_module, parse, users_files

#: By the digest of each place, such as "description= of Task() in build()": the digests of all texts written there.
Places = dict[str, list[str]]

#: A text that many files may hold, or a place that holds many texts, says too little to be worth reading and storing.
_MOST_FILES, _MOST_TEXTS = 8, 50


def digest(text: str) -> str:
    """White space does not count, since `dedent` and YAML's block styles change it."""
    return hashlib.sha256(" ".join(text.split()).encode(errors="replace")).hexdigest()[:12]


def places_of(texts: dict[str, str], *, afresh: bool = False) -> dict[str, Places]:
    """This runs for each new task. Unless `afresh`, Python files are read again only once more has been imported."""
    if afresh:
        _project.cache_clear()
    project = _project(len(sys.modules), id(sys.modules.get(newest_module())))
    # CrewAI reads its YAML files anew for each crew.
    configs = [source for path in project.configs if (source := _read(path))]
    found: dict[str, Places] = {}
    for label, text in texts.items():
        start, own = " ".join(text.split(maxsplit=2)[:2]), digest(text)
        likely = [*_modules_with(project, start), *(source for source in configs if source.may_hold(start))]
        places = (source.places.get(own, {}) for source in likely) if len(likely) <= _MOST_FILES else ()
        found[label] = {place: there for each in places for place, there in each.items()}
    return found


def is_edit(old: str, old_places: Places, new: str, new_places: Places) -> bool:
    """Whether the text with the digest `new` has been written over the one with the digest `old`."""
    return any(
        (old, new) in zip(before, now, strict=True) and old not in now and new not in before
        for place, before in old_places.items()
        if len(now := new_places.get(place, [])) == len(before)
    )


class _Source:
    def __init__(self, path: Path) -> None:
        self._path, self._content = path, path.read_text(encoding="utf-8")
        self._flat = " ".join(self._content.split())

    def may_hold(self, start: str) -> bool:
        """A quick test, which spares parsing most files."""
        start = start.partition("'")[0].partition('"')[0]
        openings = ('"', "'", '" ', "' ", "\\ ") if self._path.suffix == ".py" else ("",)
        return start in self._flat and any(opening + start in self._flat for opening in openings)

    @cached_property
    def places(self) -> dict[str, Places]:
        """By the digest of each text."""
        found, name = defaultdict(list), "/".join(self._path.parts[-1 if self._path.suffix == ".py" else -2 :])
        with suppress(SyntaxError, ValueError, RecursionError, yaml.YAMLError):
            is_python = self._path.suffix == ".py"
            texts = _in_python(parse(self._content), name) if is_python else _in_yaml(self._content, name)
            for place, text in list(texts):
                found[digest(place)].append(digest(text))
        by_text: dict[str, Places] = defaultdict(dict)
        for place, there in found.items():
            for each in there if len(there) <= _MOST_TEXTS else ():
                by_text[each][place] = there
        return by_text


def _in_python(node: ast.AST, place: str) -> Iterator[tuple[str, str]]:
    parts: list[tuple[Any, ast.AST]] = [("", child) for child in ast.iter_child_nodes(node)]
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield place, node.value
    elif isinstance(node, ast.JoinedStr):
        return
    elif isinstance(node, ast.List | ast.Tuple | ast.Set):
        # The items of a list of texts are data.
        parts = [("", item) for item in node.elts if not isinstance(item, ast.Constant)]
    elif isinstance(node, ast.Dict):
        parts = [(getattr(key, "value", ""), value) for key, value in zip(node.keys, node.values, strict=True)]
    elif isinstance(node, ast.Call):
        parts = [("", node.func), *enumerate(node.args), *((each.arg, each.value) for each in node.keywords)]
    elif isinstance(node, ast.Assign):
        parts = [(ast.unparse(node.targets[0]), node.value)]
    elif isinstance(node, ast.AnnAssign) and node.value:
        parts = [(ast.unparse(node.target), node.value)]
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        place = f"{place}/{node.name}"
    for name, child in parts:
        yield from _in_python(child, f"{place}/{name}" if isinstance(name, str | int) and name != "" else place)


def _in_yaml(content: str, name: str) -> Iterator[tuple[str, str]]:
    """CrewAI's `agents.yaml` and `tasks.yaml` give each agent or task a mapping of its fields."""
    entries = yaml.safe_load(content)
    for entry, fields in entries.items() if isinstance(entries, dict) else ():
        for field, text in fields.items() if isinstance(fields, dict) else ():
            if isinstance(text, str):
                yield f"{name}/{entry}/{field}", text


class _Project:
    """The user's modules that are loaded, and the YAML files in `config` beside them."""

    def __init__(self) -> None:
        own = set(map(Path, users_files()))
        self.modules = list(filter(None, map(_read, own)))
        self.configs = [each for folder in {path.parent for path in own} for each in folder.glob("config/*.y*ml")]


@lru_cache(maxsize=1)
def _project(*_state_of_modules: int) -> _Project:
    return _Project()


@lru_cache(maxsize=1024)
def _modules_with(project: _Project, start: str) -> list[_Source]:
    return [source for source in project.modules if source.may_hold(start)]


def _read(path: Path) -> _Source | None:
    with suppress(OSError, ValueError):
        return _source(path, (status := os.stat(path)).st_mtime_ns, status.st_size)
    return None


@lru_cache(maxsize=4096)
def _source(path: Path, *_version: int) -> _Source:
    return _Source(path)
