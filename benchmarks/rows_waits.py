"""Signals, timers and child jobs, beside DBOS's `send`, `sleep` and queue."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from benchmarks import load
from benchmarks.bench import Bench, expect
from benchmarks.report import SERVER, Figure
from benchmarks.rows_server import CLIENTS

_SLEEP_SECONDS = 0.5


def waits(bench: Bench) -> Iterator[Figure]:
    """Signal to next step, timers a second, and child jobs a second."""
    count = bench.scaled(200)
    signals, timers, children = {}, {}, {}
    for name in bench.contestants("DBOS"):
        with bench.server(name, count, REGISTRY="benchmarks.waiting_flows:REGISTRY") as server:
            load.drive(server, load.waiting("sleeping", 0.1), CLIENTS, CLIENTS)
            signals[name] = median(load.drive(server, load.waiting("listening"), bench.scaled(10), 1).times) * 1000
            sleepers = load.drive(server, load.waiting("sleeping", _SLEEP_SECONDS), count, count)
            expect(min(sleepers.times) >= _SLEEP_SECONDS, True)
            timers[name] = count / (sleepers.seconds - _SLEEP_SECONDS)
            children[name] = count / load.drive(server, load.waiting("parent", count), 1, 1).seconds
    yield Figure(SERVER, "From a signal to the next step, median", "ms", signals, {"DBOS": 2})
    yield Figure(SERVER, f"{count} jobs that start, sleep and go on, less their sleep", "timers/s", timers, {"DBOS": 2})
    yield Figure(SERVER, f"One job with {count} children of one step", "jobs/s", children, {"DBOS": 2})


ROWS = (waits,)
