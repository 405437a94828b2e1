"""Whether the owner of a job or of a pending receipt is still alive.

An owner is a locked file. The system drops the lock when its process dies and at no other time, so an owner is never
taken for dead because it is slow, and no clock is involved.
"""

from __future__ import annotations

import os
import time
import uuid
import weakref
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import IO, Protocol

import portalocker

from crewledger.receipts.db.files import open_private
from crewledger.receipts.support.errors import StoreError

# A file this young may be one whose owner has yet to lock it.
_SWEEP_AFTER_SECONDS = 60


class Owner:
    """A lock that one piece of work holds at a time, so that ending it gives up no other work."""

    def __init__(self, folder: Path) -> None:
        self.token = uuid.uuid4().hex
        self.pid = os.getpid()
        path = folder / self.token
        file = open_private(path)
        portalocker.lock(file, portalocker.LOCK_EX)
        self.end = weakref.finalize(self, _end, file, path, self.pid)


def _end(file: IO[bytes], path: Path, pid: int) -> None:
    file.close()
    if pid == os.getpid():
        with suppress(OSError):
            path.unlink()


class Liveness(Protocol):
    """On one machine an owner is alive or dead. One on a machine that has fallen silent is neither."""

    def take(self) -> Owner: ...
    def give_back(self, owner: Owner) -> None: ...
    def alive(self, token: str | None) -> bool: ...
    def dead(self, token: str | None) -> bool: ...
    def any_alive(self) -> bool: ...
    def close(self) -> None: ...


class Owners:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._idle: deque[Owner] = deque()
        self._swept = False

    def take(self) -> Owner:
        with suppress(IndexError):
            # A forked child must not work under its parent's name.
            while (owner := self._idle.pop()).pid != os.getpid():
                pass
            return owner
        try:
            if not self._swept:
                self._sweep()
            return Owner(self._folder)
        except OSError as error:
            raise StoreError(f"cannot create a lock file in {self._folder}: {error.strerror}") from error

    def give_back(self, owner: Owner) -> None:
        """Keep an owner for reuse. One that a record still names must be ended instead."""
        self._idle.append(owner)

    def alive(self, token: str | None) -> bool:
        if token is None:
            return False
        try:
            with (self._folder / token).open("rb") as file:
                portalocker.lock(file, portalocker.LOCK_SH | portalocker.LOCK_NB)
        except FileNotFoundError:
            return False
        except portalocker.LockException:
            return True
        return False

    def dead(self, token: str | None) -> bool:
        return not self.alive(token)

    def any_alive(self) -> bool:
        return any(self.alive(path.name) for path in self._folder.glob("*"))

    def close(self) -> None:
        while self._idle:
            self._idle.pop().end()

    def _sweep(self) -> None:
        # Make the folder before setting the flag, from which other threads conclude that it exists.
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._swept = True
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _SWEEP_AFTER_SECONDS and not self.alive(path.name):
                    path.unlink()
