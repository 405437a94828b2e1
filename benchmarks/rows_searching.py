"""Work whose cost grows with the store, at a usual size and at ten times that."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count as counter
from pathlib import Path
from statistics import median

from benchmarks import load
from benchmarks.bench import Bench, expect
from benchmarks.report import ALONE, US, Figure
from benchmarks.rows_operating import milliseconds
from benchmarks.rows_stored import filled
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.store import directory
from crewledger.receipts import ledger
from crewledger.receipts.db.migrator import Schema
from crewledger.receipts.db.sqlite import SQLiteDatabase
from support.sidecar import Sidecar

# A search that finds nothing reads every row.
_PATHS = {
    "Searching jobs for text that none has": "/jobs?search=ORD-20077",
    "Searching receipts for text that none has": "/receipts?search=ORD-20077",
    "The overview": "/overview",
}


def searching(bench: Bench) -> Iterator[Figure]:
    """Search, the overview, erase and migration, with 10,000 and 100,000 jobs stored."""
    for count in (bench.scaled(10_000), bench.scaled(100_000)):
        folder, taken = filled(bench, count), {}
        old = _in_format_1(folder / "state", bench.folder())
        taken["Migrating from format 1"] = milliseconds(lambda old=old: Jobs.open(old).close())
        with bench.server(US, 4, folder=folder) as server:
            for work, path in _PATHS.items():
                taken[f"{work}, median"] = median(milliseconds(partial(_get, server, path)) for _ in range(7))
            load.drive(server, load.instant(), 8, 1)
            taken["Erase"], taken["The slowest job that ran beside that erase"] = _erase_under_load(server)
        for work, value in taken.items():
            yield Figure(ALONE, f"{work}, {count:,} stored", "ms", {US: value})


def _erase_under_load(server: Sidecar) -> tuple[float, float]:
    action_id = server.http.get("/jobs").json()["jobs"][-1]["action_id"]
    with ThreadPoolExecutor() as pool:
        erasing = pool.submit(milliseconds, lambda: server.http.post(f"/jobs/{action_id}/erase").raise_for_status())
        numbers, slowest = counter(), 0.0
        while not erasing.done():
            start = partial(server.run, f"beside-{next(numbers)}", {"text": "<<a 1 0>>"}, "instant")
            slowest = max(slowest, milliseconds(lambda start=start: expect(start().status_code, 200)))
        return erasing.result(), slowest


def _in_format_1(source: Path, target: Path) -> Path:
    """The same rows in the first release's tables."""
    for name, schema in ((directory.STATE_FILE, directory.SCHEMA), (ledger.LEDGER_FILE, ledger.SCHEMA)):
        with closing(SQLiteDatabase(target / name)) as database:
            Schema(schema.kind, {1: schema.migrations[1]}).open(database, "store")
        with closing(sqlite3.connect(target / name, isolation_level=None)) as copy:
            copy.execute("ATTACH ? AS source", [str(source / name)])
            tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT IN ('meta', 'sqlite_sequence')"
            for (table,) in copy.execute(tables).fetchall():
                columns = ", ".join(column for _, column, *_ in copy.execute(f"PRAGMA table_info({table})"))
                copy.execute(f"INSERT INTO main.{table} SELECT {columns} FROM source.{table}")
    return target


def _get(server: Sidecar, path: str) -> None:
    server.http.get(path).raise_for_status()


ROWS = (searching,)
