"""Gives each job in a worker its own environment variables and working directory.

A process has one of each. So a worker notes what each job has changed, and jobs execute together only while their
changes are equal. Any other job waits until those have ended or are held, and then has its own changes put in place.
Jobs that change nothing never wait for each other.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

#: Stands for the working directory among the names of variables, none of which may hold this sign.
_DIRECTORY = "="


@dataclass(eq=False)
class JobEnvironment:
    #: Where the job's values differ from the worker's own. None is a variable that the job has unset.
    changes: dict[str, str | None] = field(default_factory=dict)
    #: False while the job is held and once it has ended. It then keeps no other job waiting.
    active: bool = False
    #: What to call when it is the job's turn.
    on_turn: list[Callable[[], None]] = field(default_factory=list)


current_environment: ContextVar[JobEnvironment | None] = ContextVar("crewledger_environment", default=None)


class Environments:
    """`on_conflict` is called when a change has to wait, so that no further job joins the ones that it waits for."""

    def __init__(self, on_conflict: Callable[[], None]) -> None:
        self.lock = threading.RLock()
        self._on_conflict, self._pid = on_conflict, os.getpid()
        self._executing: set[JobEnvironment] = set()
        self._waiting: dict[JobEnvironment, None] = {}
        #: The changes that are in place, and the worker's own value of each name that has ever been changed.
        self._in_place: dict[str, str | None] = {}
        self._original: dict[str, str | None] = {}

    def install(self) -> None:
        """Before the registry is imported, since that may bind `chdir` to a name of its own."""
        variables = type(os.environ)
        self._intercept(variables, "__setitem__", lambda _, name, value: (_variable(name), os.fsdecode(value)))
        self._intercept(
            variables, "__delitem__", lambda found, name: (_variable(name), None) if name in found else None
        )
        self._intercept(os, "chdir", lambda path: (_DIRECTORY, os.path.realpath(path, strict=True)))

    def enter(self, job: JobEnvironment, on_turn: Callable[[], None]) -> None:
        """The job wants to execute."""
        with self.lock:
            job.active = True
            self._queue(job, on_turn)

    def leave(self, job: JobEnvironment) -> None:
        """The job has ended, or is held."""
        with self.lock:
            job.active = False
            self._executing.discard(job)
            self._admit()

    def _intercept(self, owner: Any, method: str, describe: Callable[..., tuple[str, str | None] | None]) -> None:
        original = getattr(owner, method)

        @functools.wraps(original)
        def intercepted(*args: Any, **kwargs: Any) -> None:
            change = None
            # What a module sets as it is imported is for every job, since it is imported only once.
            if (job := current_environment.get()) and os.getpid() == self._pid and not _is_importing():
                # The original call raises the right error for a bad argument.
                with suppress(OSError, TypeError, ValueError):
                    change = describe(*args, **kwargs)
            if not (job and change and self._change(job, *change)):
                original(*args, **kwargs)

        setattr(owner, method, intercepted)

    def _change(self, job: JobEnvironment, name: str, value: str | None) -> bool:
        """Returns once the change is in place. False if the system would refuse it."""
        if value and ("\0" in value or (name == _DIRECTORY and not os.access(f"{value}/.", os.X_OK))):
            return False
        turn = threading.Event()
        with self.lock:
            if name not in self._in_place:
                self._original[name] = os.getcwd() if name == _DIRECTORY else os.environ.get(name)
            changes = job.changes | {name: value}
            job.changes = {key: new for key, new in changes.items() if new != self._original[key]}
            self._queue(job, turn.set)
        if not turn.is_set():
            self._on_conflict()
            turn.wait()
        return True

    def _queue(self, job: JobEnvironment, on_turn: Callable[[], None]) -> None:
        job.on_turn.append(on_turn)
        self._executing.discard(job)
        self._waiting[job] = None
        self._admit()

    def _admit(self) -> None:
        for job in list(self._waiting):
            if not self._executing:
                self._put_in_place(job.changes)
            if job.changes == self._in_place:
                del self._waiting[job]
                if job.active:
                    self._executing.add(job)
                while job.on_turn:
                    job.on_turn.pop()()

    def _put_in_place(self, changes: dict[str, str | None]) -> None:
        token = current_environment.set(None)
        for name in {*self._in_place, *changes}:
            value = changes.get(name, self._original[name])
            if value is None:
                os.environ.pop(name, None)
            elif name != _DIRECTORY:
                os.environ[name] = value
            else:
                # A folder that has been deleted since has nothing in it to find. Another job's folder has.
                os.chdir(value if os.path.isdir(value) else "/")
        self._in_place = changes
        current_environment.reset(token)


def _variable(name: str | bytes) -> str:
    if not (text := os.fsdecode(name)) or "=" in text or "\0" in text:
        raise ValueError(name)
    return text


def _is_importing() -> bool:
    return any(frame.f_code.co_name == "_find_and_load" for frame, _ in traceback.walk_stack(sys._getframe()))
