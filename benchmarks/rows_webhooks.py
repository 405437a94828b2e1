"""How fast a server works off the webhooks that it owes."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing

from benchmarks.bench import Bench, expect
from benchmarks.report import ALONE, US, Figure
from benchmarks.rows_stored import filled
from crewledger.flows.store.directory import STATE_FILE
from support.receiver import SECRET, Receiver
from support.sidecar import Sidecar
from support.waiting import wait_until


def webhooks(bench: Bench) -> Iterator[Figure]:
    """Signed webhooks a second to one receiver, from a backlog of 1,000 completed jobs and of 10,000."""
    for count in (bench.scaled(1000), bench.scaled(10_000)):
        folder = filled(bench, count)
        with closing(sqlite3.connect(folder / "state" / STATE_FILE)) as database, database:
            # As if WEBHOOK_URL had been set before any of these jobs ran.
            database.execute("INSERT INTO webhook_sender (singleton, skip_before) VALUES ('', 0)")
            [owed] = database.execute("SELECT COUNT(*) FROM outbox").fetchone()
        with closing(Receiver()) as receiver:
            receiver.held.add("/")
            settings = {"WEBHOOK_URL": receiver.url, "WEBHOOK_SECRET": SECRET}
            server = Sidecar(folder, bench.world.url, REGISTRY="benchmarks.workloads:REGISTRY", **settings).start()
            try:
                seconds = _drain(receiver, owed)
            finally:
                server.kill()
            expect(len({each.body["data"]["action_id"] for each in receiver.got["/"]}), owed)
        yield Figure(ALONE, f"Webhooks from a backlog of {count:,}", "webhooks/s", {US: owed / seconds})


def _drain(receiver: Receiver, owed: int) -> float:
    began = time.perf_counter()
    receiver.held.clear()
    wait_until(lambda: len(receiver.got["/"]) >= owed, pause=0.01)
    return time.perf_counter() - began


ROWS = (webhooks,)
