"""What a caller pays: `durable` beside a plain kickoff, `Client`, and `crewledger check`."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.bench import Bench, expect
from benchmarks.report import ALONE, US, Figure
from crewledger.flows import Client, Runtime, durable
from support.sidecar import TOKEN

_TIMES = 3


def _milliseconds(work: Callable[[int], object], times: int = _TIMES) -> float:
    """The median. `work` is given the number of the run."""
    taken = []
    for number in range(times):
        began = time.perf_counter()
        work(number)
        taken.append(time.perf_counter() - began)
    return median(taken) * 1000


def calling(bench: Bench) -> Iterator[Figure]:
    """`durable`, `Client` and `crewledger check`, each at a usual size and at ten times that."""
    os.environ["CREWAI_STORAGE_DIR"] = str(bench.folder())
    yield from _kickoffs(bench)
    yield from _client(bench)
    yield from _check(bench)


def _kickoffs(bench: Bench) -> Iterator[Figure]:
    from benchmarks.calling_flows import Counting, crew_of
    from crewledger.flows.seams.required.console import silence

    silence()
    folder = bench.folder()

    def kick_off(make: Callable[[], Any], size: int, name: str | None, number: int) -> None:
        inputs, target = {"size": size}, make()
        if name:
            result = durable(target, state_dir=folder).kickoff(inputs, action_id=f"{name}, {number}")
        else:
            result = target.kickoff(inputs)
        expect(str(result), str(size))

    for size in (3, 30):
        for work, make in ((f"A crew of {size} tasks", partial(crew_of, size)), (f"A Flow of {size} steps", Counting)):
            plain = _milliseconds(partial(kick_off, make, size, None))
            first, again = (_milliseconds(partial(kick_off, make, size, work)) for _ in range(2))
            yield Figure(ALONE, f"{work}, plain kickoff", "ms", {US: plain})
            yield Figure(ALONE, f"{work}, `durable`", "ms", {US: first})
            yield Figure(ALONE, f"{work}, `durable` again once it has completed", "ms", {US: again})


def _client(bench: Bench) -> Iterator[Figure]:
    with bench.server(US, 8, REGISTRY="benchmarks.calling_flows:REGISTRY") as server, Client(server.url, TOKEN) as jobs:

        def submit(size: int, _: int = 0) -> str:
            return jobs.submit("counting", {"size": size}).action_id

        def finish(job_id: str) -> None:
            expect(jobs.wait(job_id).status, "completed")

        def follow(job_id: str, _: int) -> None:
            expect([event.event for event in jobs.events(job_id)][-1], "completed")

        def submit_and_wait(count: int, _: int) -> None:
            for job_id in [submit(3) for _ in range(count)]:
                finish(job_id)

        submit_and_wait(8, 0)
        for count in (1, 10):
            taken = _milliseconds(partial(submit_and_wait, count))
            yield Figure(ALONE, f"`Client.submit` and `wait`, {count} at once", "ms", {US: taken})
        for size in (30, 300):
            finish(job_id := submit(size))
            taken = _milliseconds(partial(follow, job_id))
            yield Figure(ALONE, f"`Client.events` of a job of {size} steps", "ms", {US: taken})


def _check(bench: Bench) -> Iterator[Figure]:
    from benchmarks.calling_flows import REGISTRY

    folder, stored = bench.folder(), 0
    command = [str(Path(sys.executable).with_name("crewledger")), "check", "--json", "--state-dir", str(folder)]
    command += ["--registry", "benchmarks.calling_flows:REGISTRY"]

    def check(count: int, _: int) -> None:
        report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        expect([job["verdict"] for job in report["jobs"]], ["goes on"] * count)

    for count in (bench.scaled(20), bench.scaled(200)):
        with Runtime(REGISTRY, folder, background=False) as runtime, ThreadPoolExecutor(16) as pool:
            list(pool.map(partial(runtime.start, "counting"), [{"size": 3, "asks": True}] * (count - stored)))
        stored = count
        taken = _milliseconds(partial(check, count), times=1)
        yield Figure(ALONE, f"`crewledger check` of {count} waiting jobs", "ms", {US: taken})


ROWS = (calling,)
