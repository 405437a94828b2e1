"""Notices finished code that runs again after the kill and changes its own data once more, as a counter does.

Only a file that the code both reads and writes counts, and only if its content ends up different. So a report that
is written anew, or an update that has the same result twice, passes.
"""

from __future__ import annotations

import os
import sqlite3
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from crewledger.flows.engine.scopes.boundary import Boundary
from crewledger.flows.engine.scopes.scope import current_scope
from crewledger.flows.testing.observed_effects import Fact, Tally
from crewledger.flows.testing.unrecorded import plain_code_at_work

_looking: ContextVar[bool] = ContextVar("crewledger_looking", default=False)


@dataclass
class _Files:
    read: set[Path] = field(default_factory=set)
    #: What each held before it was first written, and whether it is a database.
    before: dict[Path, tuple[object, bool]] = field(default_factory=dict)


class Rewrites:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._folder = Path.cwd()
        self._finished = {fact.key for fact in tally.facts() if fact.what == "finished"}
        self._files: defaultdict[str, _Files] = defaultdict(_Files)
        if self._finished:
            sys.addaudithook(self._audit)

    def note(self, boundary: Boundary) -> None:
        if boundary.point not in ("after-step", "after-callback") or not (record := boundary.record):
            return
        where, key = f"{record.kind} {record.name!r}", f"{boundary.state_id}/{record.key}"
        for path, (content, is_database) in self._files.pop(key, _Files()).before.items():
            if _content(path, is_database) != content:
                self._tally.add(Fact("rewrote", f"change {path.name}", where))
        self._tally.add(Fact("finished", record.name, where, key))

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        if event not in ("open", "os.rename", "sqlite3.connect") or _looking.get():
            return
        name, record = details[1 if event == "os.rename" else 0], plain_code_at_work()
        scope = current_scope.get()
        key = f"{scope.run.job.id}/{record.key}" if scope and record else ""
        if isinstance(name, int) or key not in self._finished:
            return
        files, path = self._files[key], Path(os.fsdecode(name)).absolute()
        if is_database := event == "sqlite3.connect":
            # A connection may only read, and a database elsewhere may be changed by the other runs.
            rewriting = path.is_relative_to(self._folder)
        else:
            access = details[2] & (os.O_ACCMODE | os.O_APPEND) if event == "open" else os.O_WRONLY
            if access in (os.O_RDONLY, os.O_RDWR):
                files.read.add(path)
            rewriting = access in (os.O_WRONLY, os.O_RDWR) and path in files.read
        if rewriting and path not in files.before:
            files.before[path] = _content(path, is_database), is_database


def _content(path: Path, is_database: bool) -> object:
    with _unnoticed(), suppress(OSError, sqlite3.Error):
        if not is_database:
            return path.read_bytes() if path.is_file() else None
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            # Even an insert that is ignored moves a table's counter of ids.
            return sorted(line for line in database.iterdump() if "sqlite_sequence" not in line)
    return None


@contextmanager
def _unnoticed() -> Iterator[None]:
    token = _looking.set(True)
    try:
        yield
    finally:
        _looking.reset(token)
