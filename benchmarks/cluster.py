"""`python -m benchmarks.cluster` prints the cluster's figures in docs/benchmarks.md, for one and two nodes."""

from __future__ import annotations

import asyncio
import os
import re
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from benchmarks import ROOT, load
from benchmarks.bench import cpu_seconds, expect
from benchmarks.report import machine
from crewledger.flows.seams import keep_crewai_offline
from support.cluster import Cluster, Node
from support.servers import Postgres, Temporal, query
from support.waiting import wait_until
from support.world import World, script

SLOTS = 4
CLIENTS = 8
#: Seconds for each model call, and jobs for each node.
WORKLOADS = {"Instant model": (0.0, 80), "0.5 s a model call": (0.5, 16)}
ASSUMED_CORES = 16

_POSITION = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint, pg_current_wal_lsn() - '0/0'"
_ROWS = (
    "SELECT SUM(n_tup_ins + n_tup_upd + n_tup_del), (SELECT COUNT(*) FROM crewledger_state.jobs) "
    "FROM pg_stat_user_tables"
)


def rate(nodes: list[Node], request: load.Request, count: int) -> float:
    async def drive_all() -> None:
        await asyncio.gather(*(load.drive_async(node, request, count, CLIENTS) for node in nodes))

    began = time.perf_counter()
    asyncio.run(drive_all())
    return count * len(nodes) / (time.perf_counter() - began)


def totals(url: str, *servers: psutil.Process) -> list[float]:
    """Writing transactions, bytes of log, and each server's CPU seconds, so far."""
    cpu = list(map(family_cpu_seconds, servers))
    return [*map(float, query(url, _POSITION)[0]), *cpu]


def family_cpu_seconds(server: psutil.Process) -> float:
    """A child that ends meanwhile leaves its time with the server, so the count is then made again."""
    while True:
        children = server.children()
        with suppress(psutil.NoSuchProcess):
            return sum(map(cpu_seconds, [server, *children]))


def takeover_seconds(world: World, survivor: Node, victim: Node) -> float:
    """Fill both nodes, kill one, and wait until the other has made each of its model calls again."""
    points = [f"model:held-{number}:0" for number in range(2 * SLOTS)]
    for number, point in enumerate(points):
        world.hold(point)
        survivor.enqueue(f"held-{number}", {"text": script(f"held-{number}")}, "wired").raise_for_status()
    wait_until(lambda: all(world.count[point] for point in points))
    began = time.perf_counter()
    victim.kill()
    for point in points:
        world.release(point)
    wait_until(lambda: sum(world.count[point] for point in points) == 3 * SLOTS)
    seconds = time.perf_counter() - began
    expect({survivor.settled(f"held-{number}")["status"] for number in range(2 * SLOTS)}, {"completed"})
    return seconds


def commits_a_second(postgres: Postgres) -> float:
    url = postgres.new_database()
    query(url, "CREATE TABLE written (body TEXT)")
    report = postgres.pgbench(url, "INSERT INTO written VALUES (repeat('x', 1500))", "-c", "32", "-T", "3")
    return float(re.findall(r"tps = ([\d.]+)", report)[0])


def main() -> None:
    keep_crewai_offline()
    os.environ["PYTHONPATH"] = str(ROOT)
    world, rates = World(), {name: [] for name in WORKLOADS}
    with ExitStack() as stack:
        postgres = stack.enter_context(closing(Postgres().start()))
        temporal = stack.enter_context(closing(Temporal().start()))
        folder, url = Path(stack.enter_context(tempfile.TemporaryDirectory())), postgres.new_database()
        cluster = stack.enter_context(closing(Cluster(folder, world.url, url, temporal.address)))
        servers = [psutil.Process(server.pid) for server in (postgres, temporal)]
        for _ in range(2):
            cluster.start(1, REGISTRY="benchmarks.workloads:REGISTRY", MAX_CONCURRENCY=SLOTS)
            rate(cluster.nodes, load.wired(world), 3 * SLOTS)
            for name, (wait, count) in WORKLOADS.items():
                before = totals(url, *servers)
                rates[name].append(rate(cluster.nodes, load.wired(world, wait=wait), count))
                if not wait:
                    spent = zip(before, totals(url, *servers), strict=True)
                    commits, log, own_cpu, temporal_cpu = ((b - a) / count / len(cluster.nodes) for a, b in spent)
        takeover = takeover_seconds(world, *cluster.nodes)
        cluster.close()
        # A session reports its row counts as it ends.
        wait_until(lambda: not query(url, "SELECT 1 FROM pg_stat_activity WHERE application_name = 'crewledger'"))
        [(rows, jobs)] = query(url, _ROWS)
        ceiling, heading = commits_a_second(postgres), machine(folder)

    print(f"{heading}\nNodes, PostgreSQL, Temporal's dev server, the model and the clients all share it.\n")
    print(f"| Jobs a second, {SLOTS} slots a node | One node | Two nodes |\n|---|--:|--:|")
    for name, (one, two) in rates.items():
        print(f"| {name} | {one:.1f} | {two:.1f} |")
    print(
        f"\nEach job cost PostgreSQL {commits:.1f} commits, {rows / jobs:.0f} row writes, "
        f"{log / 1000:.0f} kB of log and {own_cpu * 1000:.0f} ms of CPU,\n"
        f"and Temporal {temporal_cpu * 1000:.0f} ms of CPU. "
        f"The jobs of a killed node were executing on the other after {takeover:.1f} s.\n\n"
        f"Estimate: pgbench made {ceiling:,.0f} synced commits a second here, which is {ceiling / commits:,.0f} such "
        f"jobs a second, and {ASSUMED_CORES} cores\nof this kind would carry {ASSUMED_CORES / own_cpu:,.0f}. "
        f"So one PostgreSQL tops out near {min(ceiling / commits, ASSUMED_CORES / own_cpu):,.0f} jobs a second."
    )


if __name__ == "__main__":
    main()
