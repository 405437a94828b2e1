"""The `crewledger` command, run in a clean process that already has CrewAI imported."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from crewledger.flows.testing.processes import exit_code, fork, in_clean_process


@dataclass(frozen=True)
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self) -> Any:
        assert self.out, self.err
        return json.loads(self.out)


def crewledger(folder: Path, *arguments: object, **environment: str) -> Ran:
    return in_clean_process(partial(_run, folder, [str(argument) for argument in arguments], environment))


def _run(folder: Path, arguments: list[str], environment: dict[str, str]) -> Ran:
    from crewledger.server.cli import main

    def command() -> None:
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        try:
            main()
        except SystemExit as end:
            sys.stdout.flush()
            os._exit(end.code or 0)

    os.chdir(folder)
    os.environ.update(environment)
    sys.argv = ["crewledger", *arguments]
    with TemporaryFile("w+") as out, TemporaryFile("w+") as err:
        code = exit_code(fork(command))
        out.seek(0)
        err.seek(0)
        return Ran(code, out.read(), err.read())
