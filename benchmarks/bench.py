"""What every row needs: sizes, folders, the scripted model, and a server or a process for each contestant."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.report import US, Figure
from support.sidecar import Sidecar
from support.world import World


class WrongAnswer(Exception):
    """A contestant was not timed doing the work that it was given."""


class Cost(NamedTuple):
    """Of doing a case once."""

    seconds: float
    cpu_seconds: float
    stored_bytes: float


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise WrongAnswer(f"expected {str(wanted)[:200]}, got {str(got)[:200]}")


class Bench:
    def __init__(self, root: Path, *, quick: bool, peers: bool) -> None:
        self.world = World()
        #: Folders that several rows start from, by what they hold. `clear` leaves them.
        self.kept: dict[object, Path] = {}
        self._root, self._quick, self._peers = root, quick, peers

    def scaled(self, count: int) -> int:
        return max(1, count // 10) if self._quick else count

    def contestants(self, *peers: str) -> list[str]:
        return [US, *peers] if self._peers else [US]

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._root))

    def clear(self) -> None:
        for path in {*self._root.iterdir()} - {*self.kept.values()}:
            shutil.rmtree(path, ignore_errors=True)

    @contextmanager
    def server(
        self, name: str, concurrency: int, *, folder: Path | None = None, under: Sequence[str] = (), **settings: object
    ) -> Iterator[Sidecar]:
        """Ours has default settings apart from MAX_CONCURRENCY, which is also the size of a peer's thread pool."""
        ours = [str(Path(sys.executable).with_name("aip-crewai-sidecar"))]
        command = ours if name == US else [sys.executable, "-m", "benchmarks.peer_server", name]
        server = Sidecar(
            folder or self.folder(),
            self.world.url,
            shlex.join([*under, *command]),
            ALLOWED_OPERATIONS=None,
            MAX_CONCURRENCY=concurrency,
            **{"REGISTRY": "benchmarks.workloads:REGISTRY"} | settings,
        ).start()
        try:
            yield server
        finally:
            server.kill()

    def in_process(self, name: str, *cases: str, folder: Path | None = None) -> list[float]:
        """The seconds that each case takes in a new process. in_process.py says how a case is written."""
        return [cost.seconds for cost in self.costs(name, *cases, folder=folder)]

    def costs(self, name: str, *cases: str, folder: Path | None = None) -> list[Cost]:
        folder = folder or self.folder()
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.in_process", name, *cases],
            cwd=folder,
            env=os.environ | {"CREWAI_STORAGE_DIR": str(folder / "crewai")},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise WrongAnswer(f"{name} failed: {done.stderr[-2000:]}")
        return [Cost(*cost) for cost in json.loads(done.stdout.splitlines()[-1])]


Row = Callable[[Bench], Iterator[Figure]]


def total(server: Sidecar, measure: Callable[[psutil.Process], float]) -> float:
    """Summed over the server and every process under it."""
    result = 0.0
    for process in [server.process, *server.process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            result += measure(process)
    return result


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:4])


def megabytes(process: psutil.Process) -> float:
    """PSS counts a shared page once. Only Linux has it."""
    memory = process.memory_full_info()
    return getattr(memory, "pss", memory.rss) / 1e6
