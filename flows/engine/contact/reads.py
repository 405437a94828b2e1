"""Reading a file is no contact until the job changes it. Code that is entered again would then read other data."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from crewledger.flows.engine.contact import callers, noting
from crewledger.flows.engine.contact.facts import Contact, contact_of
from crewledger.flows.engine.scopes.run import live_runs
from crewledger.flows.engine.scopes.scope import Scope, current_scope
from crewledger.flows.store.records import PLAIN_CODE


def install() -> None:
    # These raise no audit event.
    for owner, name in ((os.path, "exists"), (os.path, "isfile"), (Path, "exists"), (Path, "is_file")):
        setattr(owner, name, _reading(getattr(owner, name)))


def note_read(path: Any, verb: str = "read") -> None:
    """The code in scope reads this file, or lists this folder."""
    scope = current_scope.get()
    if not scope or scope.run not in live_runs or (scope.parent and scope.kind not in PLAIN_CODE):
        return
    if (where := _absolute(path)) and callers.caller() == "user" and not callers.is_in_resumable_function():
        scope.run.work.readers.setdefault(where, {}).setdefault(scope, verb)
        scope.run.work.versions[where] = _version(where)


def note_unseen_changes(scope: Scope) -> None:
    """A call has ended. If it ran a program or native code, only the files themselves can show what it changed."""
    if scope.record and (contact := contact_of(scope.record)) and contact.kind in ("program", "unknown"):
        for path, version in scope.run.work.versions.copy().items():
            if _version(path) != version:
                note_change(path, scope)


def note_change(path: Any, scope: Scope | None = None) -> None:
    """The code in scope is about to change this file."""
    scope = scope or current_scope.get()
    if not scope or not scope.run.work.readers or not (where := _absolute(path)):
        return
    for changed in (where, os.path.dirname(where)):
        for reader, verb in scope.run.work.readers.get(changed, {}).copy().items():
            is_own = reader is scope or (reader.record and reader.record.finished)
            if not is_own and (changed == where or verb == "listed"):
                contact = Contact("read", f"{verb} {os.path.basename(changed)}, which the job then changed", safe=True)
                owner = reader if reader.record else noting.open_note(scope.run, noting.FACTORY)
                noting.record_late(scope.run, owner, contact)


def _reading(original: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(original)
    def test(*args: Any, **kwargs: Any) -> bool:
        if live_runs and args:
            note_read(args[0], "looked for")
        return original(*args, **kwargs)

    return test


def _version(path: str) -> object:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _absolute(path: Any) -> str | None:
    try:
        return os.path.abspath(os.fsdecode(path))
    except (TypeError, ValueError, OSError):
        return None
