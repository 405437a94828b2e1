"""`--crash-at`: the command goes on in a child process, which is killed with SIGKILL at the point."""

from __future__ import annotations

import json
import os
import signal
import sys
from fnmatch import fnmatchcase

import click

from crewledger.flows.engine.scopes.boundary import Boundary
from crewledger.flows.testing.points import KINDS, Aim, respelled
from crewledger.server.cli.display import Exit


def _checked(_: click.Context, __: click.Parameter, point: str | None) -> str | None:
    if point is None:
        return None
    point = respelled(point)
    kind = point.partition(":")[0]
    if not any(fnmatchcase(known, kind) for known in KINDS):
        raise click.BadParameter(f"{kind!r} is no crash point; the points are {', '.join(KINDS)}")
    return point


crash_option = click.option(
    "--crash-at",
    metavar="POINT",
    callback=_checked,
    help="SIGKILL the job's process at this point, such as after-receipt or after-step:NAME, and exit 3.",
)


class Crash:
    def __init__(self, point: str) -> None:
        self._aim = Aim(point)

    def split(self) -> tuple[str, str] | None:
        """In the child, return None. In the parent, return the point and the job's state id once the child is killed.

        If the child ends in any other way, the parent exits as it did.
        """
        reading, self._writing = os.pipe()
        sys.stdout.flush()
        if not (child := os.fork()):
            os.close(reading)
            return None
        # The terminal sends Ctrl-C to the child as well.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os.write(self._writing, b"\n")
        os.close(self._writing)
        with os.fdopen(reading) as pipe:
            last_words = pipe.readline().strip()
        if not last_words:
            sys.exit(code if code >= 0 else Exit.FAILED)
        if sys.stderr.isatty():
            # The child's spinner had hidden the cursor.
            click.echo("\r\x1b[2K\x1b[?25h", err=True, nl=False)
        point, state_id = json.loads(last_words)
        return point, state_id

    def __call__(self, boundary: Boundary) -> None:
        if point := self._aim.hit(boundary):
            os.write(self._writing, json.dumps([point, boundary.state_id]).encode() + b"\n")
            os.kill(os.getpid(), signal.SIGKILL)
