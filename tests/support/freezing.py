"""Stopping a process with all that it started, so that none of them can answer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from support.waiting import wait_until

_STILL = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def freeze(root: psutil.Process) -> list[psutil.Process]:
    """Stop a family of processes, and return it with parents before their children."""
    family: list[psutil.Process] = []
    found = [root]
    while found:
        for process in found:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        family.extend(found)
        # A fork that is under way still ends, so a list of children is whole only once their parent has stopped.
        wait_until(lambda: all(map(_is_still, family)), pause=0.001)
        found = [child for parent in family for child in _children(parent) if child not in family]
    return family


@contextmanager
def frozen(root: psutil.Process) -> Iterator[None]:
    family = freeze(root)
    try:
        yield
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def _children(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return process.children()
    return []


def _is_still(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() in _STILL
    return True
