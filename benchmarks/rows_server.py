"""Rows that load a server, beside "bare" and "DBOS"."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import Iterator
from contextlib import closing
from statistics import median

from benchmarks import load
from benchmarks.bench import Bench, expect, megabytes, total
from benchmarks.load import Load, Request
from benchmarks.report import SERVER, US, Figure
from support.servers import Postgres
from support.sidecar import Sidecar

CLIENTS = 16
SLOW_SYNC_MS = 2


def instant(bench: Bench) -> Iterator[Figure]:
    """Blocking jobs on an instant model."""
    yield from _throughput(f"Blocking jobs, {CLIENTS} clients, instant model", _each(bench, load.instant(), 1000))


def wired(bench: Bench) -> Iterator[Figure]:
    """The OpenAI provider over loopback."""
    loads = _each(bench, load.wired(bench.world), 400)
    yield from _throughput(f"OpenAI provider, two model calls and a tool, 200 tokens, {CLIENTS} clients", loads)


def slow_model(bench: Bench) -> Iterator[Figure]:
    """200 of the same at once, 2 s a model call."""
    count = bench.scaled(200)
    work = f"The same, {count} jobs at once, 2 s a model call"
    yield from _all_at_once(bench, work, count, load.wired(bench.world), load.wired(bench.world, wait=2), 3)


def memory(bench: Bench) -> Iterator[Figure]:
    """Memory with 16 clients."""

    def weigh(name: str, **settings: object) -> float:
        with bench.server(name, CLIENTS, **settings) as server:
            load.drive(server, load.instant(), bench.scaled(100), CLIENTS)
            return total(server, megabytes)

    sizes = {name: weigh(name) for name in bench.contestants("DBOS")}
    yield Figure(SERVER, f"Memory of all processes, {CLIENTS} clients, instant model", "MB", sizes, {"DBOS": 0.67})
    yield Figure(SERVER, "The same with `WORKERS=2`", "MB", sizes | {US: weigh(US, WORKERS=2)}, {"DBOS": 0.67})


def postgres(bench: Bench) -> Iterator[Figure]:
    """One node on PostgreSQL, beside DBOS on PostgreSQL. Needs PostgreSQL's server programs."""
    cases = {
        "instant model": (load.instant(), bench.scaled(200)),
        "OpenAI provider": (load.wired(bench.world), bench.scaled(80)),
    }
    loads: dict[str, dict[str, Load]] = {work: {} for work in cases}
    with closing(Postgres().start()) as database:
        for name in bench.contestants("DBOS"):
            with bench.server(name, CLIENTS, DATABASE_URL=database.new_database()) as server:
                for work, (request, count) in cases.items():
                    loads[work][name] = load.warm_and_drive(server, request, count, CLIENTS)
    for work in cases:
        rates = {name: done.rate for name, done in loads[work].items()}
        yield Figure(SERVER, f"On PostgreSQL, {work}, {CLIENTS} clients", "jobs/s", rates, {"DBOS": 2})


def latency(bench: Bench) -> Iterator[Figure]:
    """One job at a time, with small and large inputs and outputs."""
    cases = {
        "One job at a time, instant model, median": (load.instant(), 100, {"bare": 1.0}),
        "The same with a 1 MiB input": (load.instant(size=2**20 - 100), 10, {}),
        "The same with a 4 MiB output": (load.instant(words=2**22 // 32), 5, {}),
    }
    times: dict[str, dict[str, float]] = {work: {} for work in cases}
    for name in bench.contestants("bare", "DBOS"):
        with bench.server(name, CLIENTS) as server:
            load.drive(server, load.instant(), 5, 1)
            for work, (request, count, _) in cases.items():
                times[work][name] = median(load.drive(server, request, bench.scaled(count), 1).times) * 1000
    for work, (_, _, targets) in cases.items():
        yield Figure(SERVER, work, "ms", times[work], targets)


def streams(bench: Bench) -> Iterator[Figure]:
    """First token latency, and tokens a second over 100 streams."""
    count, words = bench.scaled(100), 500
    first, rates = {}, {}
    for name in bench.contestants("bare"):
        with bench.server(name, count) as server:
            alone = load.warm_and_drive(server, load.streamed(bench.world, 20), bench.scaled(30), 1)
            first[name] = median(alone.times) * 1000
            load.drive(server, load.streamed(bench.world, 2), CLIENTS, CLIENTS)
            rates[name] = load.drive(server, load.streamed(bench.world, words), count, count).rate * words
    yield Figure(SERVER, "From request to first token, median", "ms", first)
    yield Figure(SERVER, f"{count} streams of {words} tokens at once", "tokens/s", rates)


def status_reads(bench: Bench) -> Iterator[Figure]:
    """Reading a job's status while 16 clients keep the server busy."""

    async def read_under_load(server: Sidecar, action: str) -> list[float]:
        busy = asyncio.create_task(load.drive_async(server, load.instant(), bench.scaled(120), CLIENTS))
        times = []
        async with load.connect(server) as session:
            while not busy.done():
                times.append(await load.status(action)(session))
                await asyncio.sleep(0.005)
        await busy
        return sorted(times)

    times = {}
    for name in bench.contestants("bare", "DBOS"):
        with bench.server(name, CLIENTS) as server:
            load.drive(server, load.instant(), 2 * CLIENTS, CLIENTS)
            expect(server.run("read-me", {"text": "<<word 1 0>>"}, "instant").json()["raw"], "word")
            times[name] = asyncio.run(read_under_load(server, "read-me"))
    for work, share in (("A status read under load, median", 0.5), ("The same, 99th percentile", 0.99)):
        yield Figure(SERVER, work, "ms", {name: each[int(len(each) * share)] * 1000 for name, each in times.items()})


def thousand(bench: Bench) -> Iterator[Figure]:
    """1,000 jobs at once."""
    count = bench.scaled(1000)
    work = f"{count:,} jobs at once, one model call of 2 s"
    yield from _all_at_once(bench, work, count, load.instant(), load.instant(wait=2), 1)


def syncs(bench: Bench) -> Iterator[Figure]:
    """Synced writes for each job, on a disk made slow. Needs strace."""
    if not shutil.which("strace"):
        raise FileNotFoundError("this row needs strace")
    cases = {
        "instant model, one at a time": (load.instant(), 10, 1),
        "two model calls and a tool, one at a time": (load.wired(bench.world), 5, 1),
        f"instant model, {CLIENTS} clients": (load.instant(), 48, CLIENTS),
        "instant model, 128 clients": (load.instant(), 128, 128),
    }
    counts: dict[str, dict[str, float]] = {work: {} for work in cases}
    rates = {}
    for name in bench.contestants("DBOS"):
        trace = bench.folder() / "syncs"
        calls, delay = "fsync,fdatasync", f"delay_exit={SLOW_SYNC_MS * 1000}"
        strace = ["strace", "-f", "--seccomp-bpf", f"-etrace={calls}", f"-einject={calls}:{delay}", f"-o{trace}"]
        with bench.server(name, 128, under=strace) as server:
            load.drive(server, load.instant(), CLIENTS, CLIENTS)
            for work, (request, count, clients) in cases.items():
                before = trace.read_text().count("sync(")
                done = load.drive(server, request, bench.scaled(count), clients)
                counts[work][name] = (trace.read_text().count("sync(") - before) / len(done.times)
                rates[name] = done.rate
    for work in cases:
        yield Figure(SERVER, f"Synced writes, {work}", "a job", counts[work])
    yield Figure(SERVER, f"The last of those, with {SLOW_SYNC_MS} ms added to each sync", "jobs/s", rates)


def _each(bench: Bench, request: Request, count: int) -> dict[str, Load]:
    """The peers get a quarter of the jobs, which keeps them busy for about as long."""
    loads = {}
    for name in bench.contestants("bare", "DBOS"):
        with bench.server(name, CLIENTS) as server:
            loads[name] = load.warm_and_drive(
                server, request, bench.scaled(count if name == US else count // 4), CLIENTS
            )
    return loads


def _throughput(work: str, loads: dict[str, Load]) -> Iterator[Figure]:
    yield Figure(SERVER, work, "jobs/s", {name: done.rate for name, done in loads.items()}, {"DBOS": 5})
    yield Figure(SERVER, "CPU time of all processes", "ms a job", {name: done.cpu_ms for name, done in loads.items()})


def _all_at_once(
    bench: Bench, work: str, count: int, warm_up: Request, request: Request, target: float
) -> Iterator[Figure]:
    async def drive_and_weigh(server: Sidecar) -> tuple[float, float]:
        driving = asyncio.create_task(load.drive_async(server, request, count, count))
        peak = 0.0
        while not driving.done():
            await asyncio.wait([driving], timeout=1)
            peak = max(peak, await asyncio.to_thread(total, server, megabytes))
        return driving.result().rate, peak

    rates, peaks = {}, {}
    for name in bench.contestants("DBOS"):
        with bench.server(name, count) as server:
            load.drive(server, warm_up, CLIENTS, CLIENTS)
            rates[name], peaks[name] = asyncio.run(drive_and_weigh(server))
    yield Figure(SERVER, work, "jobs/s", rates, {"DBOS": target})
    yield Figure(SERVER, "Peak memory of all processes", "MB", peaks, {"DBOS": 1})


ROWS = (instant, wired, slow_model, thousand, memory, postgres, latency, streams, status_reads, syncs)
