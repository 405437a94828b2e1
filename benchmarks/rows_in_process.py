"""Rows without a server: `Runtime` and `Ledger` beside @persist, DBOS and LangGraph."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.report import ALONE, GROWTH, IN_PROCESS, US, Figure


def flow(bench: Bench) -> Iterator[Figure]:
    """A Flow of 41 steps, and one with 1 MB of state over 200."""
    names = bench.contestants("@persist", "DBOS", "LangGraph", "no persistence")
    steps = bench.scaled(200) - 1
    cases = f"flow:{bench.scaled(40)}:41:0", f"flow:1:{steps}:1000000"
    times = {name: bench.in_process(name, *cases) for name in names}
    small, large = ({name: times[name][case] * 1000 for name in names} for case in (0, 1))
    yield Figure(IN_PROCESS, "A 41-step Flow, median", "ms", small, {"@persist": 2, "DBOS": 4, "LangGraph": 2})
    yield Figure(IN_PROCESS, f"A Flow with 1 MB of state over {steps} steps", "ms", large, {"DBOS": 1})


def mailing(bench: Bench) -> Iterator[Figure]:
    """One step with an effect for each row of its state, beside as many DBOS steps."""
    sizes = bench.scaled(200), bench.scaled(2000)
    cases = [f"mailing:1:{rows}" for rows in sizes]
    times = {name: bench.in_process(name, *cases) for name in bench.contestants("DBOS")}
    for case, rows in enumerate(sizes):
        each = {name: seconds[case] * 1000 / rows for name, seconds in times.items()}
        yield Figure(
            IN_PROCESS, f"An effect for each of {rows:,} models in the state", "ms an effect", each, {"DBOS": 1}
        )


def linear(bench: Bench) -> Iterator[Figure]:
    """CPU time and disk for each item, with some items and with ten times as many."""
    sizes = bench.scaled(200), bench.scaled(2000)
    works = {
        "mailing": "An effect for each row",
        "queue": "`list.pop`, `set.add` and an int key in a loop of steps",
    }
    costs = iter(bench.costs(US, *(f"{method}:1:{size}" for method in works for size in sizes)))
    for work in works.values():
        few, many = (f"{size:,} items" for size in sizes)
        spent = {few: (next(costs), sizes[0]), many: (next(costs), sizes[1])}
        cpu = {name: cost.cpu_seconds / size * 1000 for name, (cost, size) in reversed(spent.items())}
        disk = {name: cost.stored_bytes / size for name, (cost, size) in reversed(spent.items())}
        yield Figure(GROWTH, f"{work}, CPU time", "ms an item", cpu, {few: 0.7})
        yield Figure(GROWTH, "The same, stored", "bytes an item", disk, {few: 0.7})


def apply_once(bench: Bench) -> Iterator[Figure]:
    """`Ledger.apply_once` beside a DBOS step."""
    repeats = {US: bench.scaled(2000), "DBOS": bench.scaled(20)}
    times = {name: bench.in_process(name, f"effect:{repeats[name]}")[0] * 1000 for name in bench.contestants("DBOS")}
    yield Figure(IN_PROCESS, "`Ledger.apply_once`, or one DBOS step, median", "ms", times, {"DBOS": 2})


def replay(bench: Bench) -> Iterator[Figure]:
    """Resuming a job that had made 20 and 2,000 model calls."""
    sizes = 20, bench.scaled(2000)
    for calls, seconds in zip(sizes, bench.in_process(US, *(f"replay:3:{calls}" for calls in sizes)), strict=True):
        yield Figure(ALONE, f"Resume and replay {calls:,} model calls, median", "ms", {US: seconds * 1000})


ROWS = (flow, mailing, linear, apply_once, replay)
