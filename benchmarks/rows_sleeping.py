"""What sleeping jobs cost a server, and how late a timer fires among them."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.bench import Bench, cpu_seconds, expect, megabytes, total
from benchmarks.report import ALONE, US, Figure
from benchmarks.rows_stored import multiply
from support.sidecar import Sidecar
from support.waiting import wait_until

_IDLE_SECONDS = 10
_TIMER_SECONDS = 1


def sleeping(bench: Bench) -> Iterator[Figure]:
    """An idle server with no sleeping job, and with 100,000."""
    folder, count = bench.folder(), bench.scaled(100_000)
    with _server(bench, folder) as server:
        _start(server, "seed-action-id", 3 * 86_400)
        seed = wait_until(lambda: (job := server.http.get("/jobs/seed-action-id").json())["waiting_for"] and job)
    yield from _measure(bench, bench.folder(), "no job")
    expect(multiply(folder, count, seed["state_id"])["waits"], count)
    yield from _measure(bench, folder, f"{count:,} jobs")


def _measure(bench: Bench, folder: Path, jobs: str) -> Iterator[Figure]:
    with _server(bench, folder) as server:
        late = []
        for number in range(3):
            _start(server, action_id := f"{jobs}-{number}", _TIMER_SECONDS)
            late.append(float(server.settled(action_id)["output"]["raw"]) - _TIMER_SECONDS)
        expect(min(late) >= 0, True)
        before = total(server, cpu_seconds)
        time.sleep(_IDLE_SECONDS)
        share = (total(server, cpu_seconds) - before) / _IDLE_SECONDS
        yield Figure(ALONE, f"Idle with {jobs} asleep, CPU", "% of a core", {US: share * 100})
        yield Figure(ALONE, f"Idle with {jobs} asleep, memory", "MB", {US: total(server, megabytes)})
        yield Figure(ALONE, f"A timer's lateness with {jobs} asleep, worst of 3", "ms", {US: max(late) * 1000})


@contextmanager
def _server(bench: Bench, folder: Path) -> Iterator[Sidecar]:
    server = Sidecar(folder, bench.world.url, REGISTRY="support.sleeping_crews:crews").start()
    try:
        yield server
        # Killed workers might still hold the files.
        server.process.terminate()
        server.process.wait()
    finally:
        server.kill()


def _start(server: Sidecar, action_id: str, seconds: float) -> None:
    body = {"crew_id": "sleeper", "action_id": action_id, "input": {"seconds": seconds}}
    server.http.post("/jobs", json=body, headers={"Idempotency-Key": "k", "Prefer": "respond-async"}).raise_for_status()


ROWS = (sleeping,)
