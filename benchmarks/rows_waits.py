"""Signals, timers and child jobs, beside DBOS's `send`, `sleep` and queue."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from benchmarks import load
from benchmarks.bench import Bench, expect
from benchmarks.report import SERVER, US, Figure
from benchmarks.rows_server import CLIENTS

_SLEEP_SECONDS = 0.5
#: On SQLite, DBOS looks for messages and queued work once a second unless it is told otherwise.
_QUICK_POLL_SECONDS = 0.01


def waits(bench: Bench) -> Iterator[Figure]:
    """Signal to next step, timers a second, and child jobs a second."""
    count = bench.scaled(200)
    signals, timers, children = {}, {}, {}

    def measure(name: str, **settings: object) -> tuple[float, float, float]:
        with bench.server(name, count, REGISTRY="benchmarks.waiting_flows:REGISTRY", **settings) as server:
            load.drive(server, load.waiting("sleeping", 0.1), CLIENTS, CLIENTS)
            signal = median(load.drive(server, load.waiting("listening"), bench.scaled(10), 1).times)
            sleepers = load.drive(server, load.waiting("sleeping", _SLEEP_SECONDS), count, count)
            expect(min(sleepers.times) >= _SLEEP_SECONDS, True)
            parent = load.drive(server, load.waiting("parent", count), 1, 1)
            return signal * 1000, count / (sleepers.seconds - _SLEEP_SECONDS), count / parent.seconds

    for name in bench.contestants("DBOS"):
        signals[name], timers[name], children[name] = measure(name)
    quick_signals, quick_children = {US: signals[US]}, {US: children[US]}
    if "DBOS" in signals:
        quick_signals["DBOS"], _, quick_children["DBOS"] = measure("DBOS", PEER_POLL_SECONDS=_QUICK_POLL_SECONDS)
    quickly = f"The same, with DBOS polling every {_QUICK_POLL_SECONDS * 1000:.0f} ms"
    yield Figure(SERVER, "From a signal to the next step, median", "ms", signals, {"DBOS": 2})
    yield Figure(SERVER, quickly, "ms", quick_signals)
    yield Figure(SERVER, f"{count} jobs that start, sleep and go on, less their sleep", "timers/s", timers, {"DBOS": 2})
    yield Figure(SERVER, f"One job with {count} children of one step", "jobs/s", children, {"DBOS": 2})
    yield Figure(SERVER, quickly, "jobs/s", quick_children)


ROWS = (waits,)
