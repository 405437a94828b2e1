"""Finds out whether jobs have changed their worker process.

A worker that has been changed is replaced, not repaired: if a variable that a module set on import were removed,
the module would not set it again.
"""

from __future__ import annotations

import locale
import logging
import os
import resource
import socket
import sys
from collections.abc import Callable

import psutil

_MEGABYTE = 1024 * 1024
_LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE)


def _file(descriptor: int) -> object:
    found = os.fstat(descriptor)
    return found.st_dev, found.st_ino


def _umask() -> object:
    """Only Linux shows it. `os.umask` tells it by changing it, which would affect the jobs that are running."""
    with open("/proc/self/status", "rb", buffering=0) as status:
        return status.read(256).partition(b"\nUmask:")[2].partition(b"\n")[0]


_SHARED: dict[str, Callable[[], object]] = {
    # `os.environ.copy` would decode every name and value, twice for each job.
    "environment": lambda: os.environ._data.copy(),  # type: ignore[attr-defined]
    "working directory": os.getcwd,
    "standard output": lambda: (sys.stdout, sys.stdout.closed, _file(1)),
    "standard error": lambda: (sys.stderr, sys.stderr.closed, _file(2)),
    "logging": lambda: (list(logging.root.handlers), logging.root.manager.disable),
    "default timeout for sockets": socket.getdefaulttimeout,
    "locale": lambda: locale.setlocale(locale.LC_ALL),
    "resource limits": lambda: [resource.getrlimit(limit) for limit in _LIMITS],
    "umask": _umask,
}


class Baseline:
    """This process as it is before its first job."""

    def __init__(self, max_growth_mb: int) -> None:
        self._process = psutil.Process()
        self._max_growth_mb = max_growth_mb
        self._memory = self._process.memory_info().rss
        self._shared = {name: _look(read) for name, read in _SHARED.items()}

    def difference(self) -> str | None:
        """Why the process should take no further job, if it should not."""
        for name, read in _SHARED.items():
            if _look(read) != self._shared[name]:
                return f"a job changed its {name}"
        grown = (self._process.memory_info().rss - self._memory) // _MEGABYTE
        return f"its memory has grown by {grown} MB" if grown > self._max_growth_mb else None


def _look(read: Callable[[], object]) -> object:
    try:
        return read()
    except (OSError, ValueError, AttributeError, KeyError, RuntimeError):
        # It has been closed or deleted, or another thread is changing it.
        return None
