"""Rows without a server: `Runtime` and `Ledger` beside @persist, DBOS and LangGraph."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.report import ALONE, IN_PROCESS, US, Figure


def flow(bench: Bench) -> Iterator[Figure]:
    """A Flow of 41 steps, and one with 1 MB of state over 200."""
    names = bench.contestants("@persist", "DBOS", "LangGraph", "no persistence")
    steps = bench.scaled(200) - 1
    cases = f"flow:{bench.scaled(40)}:41:0", f"flow:1:{steps}:1000000"
    times = {name: bench.in_process(name, *cases) for name in names}
    small, large = ({name: times[name][case] * 1000 for name in names} for case in (0, 1))
    yield Figure(IN_PROCESS, "A 41-step Flow, median", "ms", small, {"@persist": 2, "DBOS": 2, "LangGraph": 1})
    yield Figure(IN_PROCESS, f"A Flow with 1 MB of state over {steps} steps", "ms", large)


def mailing(bench: Bench) -> Iterator[Figure]:
    """One step with an effect for each row of its state, beside as many DBOS steps."""
    sizes = bench.scaled(200), bench.scaled(2000)
    cases = [f"mailing:1:{rows}" for rows in sizes]
    times = {name: bench.in_process(name, *cases) for name in bench.contestants("DBOS")}
    for case, rows in enumerate(sizes):
        each = {name: seconds[case] * 1000 / rows for name, seconds in times.items()}
        yield Figure(IN_PROCESS, f"An effect for each of {rows:,} models in the state", "ms an effect", each)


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


ROWS = (flow, mailing, apply_once, replay)
