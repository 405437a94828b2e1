"""Kills a worker together with the programs that its tools started."""

from __future__ import annotations

import os
import signal
from contextlib import suppress

import psutil


def kill_tree(pid: int) -> None:
    """Kill a process, its process group, and those of its descendants that have left the group."""
    family: list[psutil.Process] = []
    with suppress(psutil.Error):
        family = psutil.Process(pid).children(recursive=True)
    # The worker dies first, or a tool would see its program end and go on. A worker that kills itself must die last.
    if pid != os.getpid():
        _kill_group(pid)
    for child in family:
        with suppress(psutil.Error, OSError):
            if os.getpgid(child.pid) != pid:
                child.kill()
    if pid == os.getpid():
        _kill_group(pid)


def _kill_group(pid: int) -> None:
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
