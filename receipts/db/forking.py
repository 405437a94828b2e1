"""Lets a process fork only between uses of SQLite.

A child that inherits a connection believes that it holds locks which it does not, and can lose its commits.
"""

from __future__ import annotations

import threading


class ForkGate:
    """Entered, by any number of threads and re-entrantly, around each use of a connection."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._inside: list[int] = []
        self._forks = 0

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            while self._forks and thread not in self._inside:
                self._changed.wait()
            self._inside.append(thread)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._inside.remove(threading.get_ident())
            self._changed.notify_all()

    def shut(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: set(self._inside) <= {threading.get_ident()})

    def open(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()
