"""Kills the workers that outlive the server.

A worker ends itself when the server goes, but cannot while a tool's C code holds the interpreter's lock.
"""

from __future__ import annotations

import subprocess
from collections.abc import Iterable
from contextlib import suppress

# The server writes a line with the workers' process groups whenever they change, and its death ends the input. The
# pause lets the workers kill themselves first, which also reaches the programs that have left their group.
_SCRIPT = """
trap '' HUP INT TERM
groups=
while read -r line; do groups=$line; done
[ -z "$groups" ] || { sleep 1; kill -s KILL -- $groups; }
"""


class Reaper:
    def __init__(self) -> None:
        self._shell: subprocess.Popen[bytes] | None = None
        # In an image without a shell, workers still end themselves when the server goes.
        with suppress(FileNotFoundError):
            quiet = subprocess.DEVNULL
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT], 0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
            )

    def watch(self, workers: Iterable[int]) -> None:
        if self._shell and self._shell.stdin:
            with suppress(BrokenPipeError):
                self._shell.stdin.write(" ".join(f"-{pid}" for pid in workers).encode() + b"\n")

    def close(self) -> None:
        if shell := self._shell:
            self._shell = None
            shell.kill()
            shell.communicate()
