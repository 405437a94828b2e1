"""The headline rows again, on a store that already holds many jobs."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks import load
from benchmarks.bench import Bench, expect
from benchmarks.report import STORED, US, Figure
from benchmarks.rows_server import CLIENTS
from support.world import script

_SEED = "seed-action-id"


def stored(bench: Bench) -> Iterator[Figure]:
    """The same work with 100,000 jobs stored."""
    count = bench.scaled(100_000)
    full, empty = f"{count:,} stored", "empty"
    folders = {full: filled(bench, count), empty: bench.folder()}
    results: dict[tuple[str, str], dict[str, float]] = {}
    for name, folder in folders.items():
        with bench.server(US, CLIENTS, folder=folder) as server:
            instant = load.warm_and_drive(server, load.instant(), bench.scaled(1000), CLIENTS)
            wired = load.warm_and_drive(server, load.wired(bench.world), bench.scaled(300), CLIENTS)
            alone = load.drive(server, load.instant(), bench.scaled(200), 1)
        flow, effect = bench.in_process(US, f"flow:{bench.scaled(40)}:41:0", "effect:2000", folder=folder)
        for key, value in {
            (f"Instant model, {CLIENTS} clients", "jobs/s"): instant.rate,
            (f"OpenAI provider, {CLIENTS} clients", "jobs/s"): wired.rate,
            ("One job at a time, median", "ms"): median(alone.times) * 1000,
            ("A 41-step Flow, median", "ms"): flow * 1000,
            ("`Ledger.apply_once`, median", "ms"): effect * 1000,
        }.items():
            results.setdefault(key, {})[name] = value
    for (work, unit), values in results.items():
        yield Figure(STORED, work, unit, values, {empty: 0.9})


def filled(bench: Bench, count: int) -> Path:
    """Run one real job with a tool call, and copy every row that it left under new ids."""
    folder = bench.folder()
    with bench.server(US, 1, folder=folder) as server:
        server.run(_SEED, {"text": script("seed", pay="a")}, "wired").raise_for_status()
        state_id = server.settled(_SEED)["state_id"]
        [receipt] = server.http.get("/receipts").json()["receipts"]
    # State ids and receipt ids sort by time. Action ids are the caller's, and fall all over their index.
    new_ids = {
        state_id: "printf('00000000-0000-7000-8000-%012d', n)",
        receipt["receipt_id"]: "printf('rcpt_%032d', n)",
        _SEED: "printf('%08x', n * 2654435761 % 4294967296)",
    }
    copied = {}
    for path in (folder / "state").glob("*.sqlite3"):
        with closing(sqlite3.connect(path)) as database, database:
            for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                copied[table] = _copy_rows(database, table, new_ids, count)
    expect((copied["jobs"], copied["receipts"]), (count, count))
    return folder


def _copy_rows(database: sqlite3.Connection, table: str, new_ids: dict[str, str], count: int) -> int:
    kinds = {name: kind for _, name, kind, *_ in database.execute(f"PRAGMA table_info({table})") if name != "id"}
    if kinds.keys().isdisjoint(("state_id", "flow_uuid")):
        return 0
    values = []
    for value, kind in kinds.items():
        for old, new in new_ids.items() if kind == "TEXT" else ():
            value = f"replace({value}, '{old}', {new})"
        values.append(value)
    database.execute(f"CREATE TEMP TABLE seed_{table} AS SELECT * FROM {table}")
    return database.execute(
        f"INSERT INTO {table} ({', '.join(kinds)}) "
        f"WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {count}) "
        f"SELECT {', '.join(values)} FROM copies CROSS JOIN seed_{table}"
    ).rowcount


ROWS = (stored,)
