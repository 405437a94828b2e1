"""The first release, taken from this repository's history and run in other processes."""

import os
import subprocess
import sys
from pathlib import Path

COMMIT = "fe89f32"
TESTS = Path(__file__).parents[1]


class Release:
    def __init__(self, folder: Path) -> None:
        (package := folder / "crewledger").mkdir()
        archive = subprocess.check_output(["git", "archive", COMMIT, "receipts", "flows", "server"], cwd=TESTS.parent)
        subprocess.run(["tar", "-x", "-C", package], input=archive, check=True)
        self._path = os.pathsep.join([str(folder), str(TESTS)])
        self._proof = f"import crewledger.receipts as r; assert r.__file__.startswith({str(folder)!r}), r.__file__\n"

    def start(self, source: str, *arguments: object, **options) -> subprocess.Popen[str]:
        command = [sys.executable, "-c", self._proof + source, *map(str, arguments)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | {"PYTHONPATH": self._path, "PYTHONOPTIMIZE": ""}
        return subprocess.Popen(command, env=environment, text=True, **pipes, **options)

    def run(self, source: str, *arguments: object, **options) -> str:
        with self.start(source, *arguments, **options) as process:
            output, errors = process.communicate()
        assert process.returncode == 0, errors[-4000:]
        return output
