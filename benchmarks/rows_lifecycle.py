"""Starting, stopping, dying, and running for a long time."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from benchmarks import load
from benchmarks.bench import Bench, expect, megabytes, total
from benchmarks.report import ALONE, SERVER, US, Figure
from benchmarks.rows_server import CLIENTS
from crewledger.server.cli import COMMANDS
from support.sidecar import Sidecar
from support.world import script


def restart(bench: Bench) -> Iterator[Figure]:
    """Cold start, and kill to resume."""
    cold, resumed, repeated = {}, {}, {}
    for name in bench.contestants("bare", "DBOS"):
        began = time.perf_counter()
        with bench.server(name, CLIENTS) as server:
            load.drive(server, load.wired(bench.world), 1, 1)
            cold[name] = time.perf_counter() - began
            if name != "bare":
                action = _held_job(bench, server)
                began = time.perf_counter()
                server.kill()
                bench.world.release(f"model:{action}:1")
                expect(server.start().settled(action, 120)["status"], "completed")
                resumed[name] = time.perf_counter() - began
                repeated[name] = bench.world.count[f"model:{action}:0"] - 1
    yield Figure(SERVER, "From launch to the first job's answer", "s", cold)
    yield Figure(SERVER, "From SIGKILL in a job's second model call to its answer", "s", resumed)
    yield Figure(SERVER, "Finished model calls that this repeats", "calls", repeated)


def stop(bench: Bench) -> Iterator[Figure]:
    """Cancel to stop, and a worker's death to resume."""
    cancels, resumes = [], []
    with bench.server(US, CLIENTS) as server:
        for _ in range(bench.scaled(10)):
            action = _held_job(bench, server)
            cancels.append(_seconds(lambda action=action: server.cancel(action, "wired").raise_for_status()))
            expect(server.settled(action)["status"], "cancelled")

            action = _held_job(bench, server)
            began = time.perf_counter()
            # The workers are the children of the fork server.
            for worker in [worker for child in server.process.children() for worker in child.children()]:
                worker.kill()
            bench.world.release(f"model:{action}:1")
            view = server.settled(action)
            resumes.append(time.perf_counter() - began)
            expect((view["status"], view["attempt"], bench.world.count[f"model:{action}:0"]), ("completed", 2, 1))
    yield Figure(ALONE, "From cancel to stopped, in a model call, median", "ms", {US: median(cancels) * 1000})
    yield Figure(ALONE, "From SIGKILL of a worker to its job's answer, median", "ms", {US: median(resumes) * 1000})


def soak(bench: Bench) -> Iterator[Figure]:
    """Memory, descriptors and threads over 12,000 jobs."""
    lap = bench.scaled(4000)
    measures = {"MB": megabytes, "descriptors": psutil.Process.num_fds, "threads": psutil.Process.num_threads}
    figures: dict[str, list[Figure]] = {unit: [] for unit in measures}
    # With few workers, each runs enough jobs to fill its caches.
    with bench.server(US, CLIENTS, WORKERS=2) as server:
        for done in (lap, 2 * lap, 3 * lap):
            load.drive(server, load.wired(bench.world), lap // 20, CLIENTS)
            load.drive(server, load.instant(), lap - lap // 20, CLIENTS)
            for unit, measure in measures.items():
                figures[unit].append(Figure(ALONE, f"After {done:,} jobs", unit, {US: total(server, measure)}))
    for series in figures.values():
        yield from series


def commands(bench: Bench) -> Iterator[Figure]:
    """Each command's start-up."""
    program, folder = Path(sys.executable).with_name("crewledger"), bench.folder()

    def milliseconds(*arguments: str) -> float:
        run = partial(subprocess.run, [program, *arguments], check=True, capture_output=True, cwd=folder)
        return _seconds(run) * 1000

    start = ["instant", "--registry=benchmarks.workloads:REGISTRY", "--action-id=job", "--input=text=<<word 1 0>>"]
    yield Figure(ALONE, "`crewledger start`, with its job", "ms", {US: milliseconds("start", *start)})
    for name, *arguments in (("inspect", "job"), ("list",), ("--help",)):
        yield Figure(ALONE, f"`crewledger {name}`", "ms", {US: milliseconds(name, *arguments)})
    times = {name: milliseconds(name, "--help") for name in COMMANDS}
    slowest = max(times, key=times.__getitem__)
    yield Figure(ALONE, f"`--help` of each of {len(times)} commands, median", "ms", {US: median(times.values())})
    yield Figure(ALONE, f"The slowest of them, `{slowest}`", "ms", {US: times[slowest]})


def _held_job(bench: Bench, server: Sidecar) -> str:
    """Start a job, and return once it waits in its second model call."""
    action = load.new_id()
    bench.world.hold(f"model:{action}:1")
    caller = ThreadPoolExecutor(1)
    caller.submit(server.run, action, {"text": script(action, pay="a")}, "wired")
    caller.shutdown(wait=False)
    bench.world.reached(f"model:{action}:1")
    return action


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


ROWS = (restart, stop, soak, commands)
