"""The headline rows again, on a store that already holds many jobs."""

from __future__ import annotations

import os
import shutil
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
            instant = load.warm_and_drive(server, load.instant(), bench.scaled(600), CLIENTS)
            wired = load.warm_and_drive(server, load.wired(bench.world), bench.scaled(200), CLIENTS)
            alone = load.drive(server, load.instant(), bench.scaled(100), 1)
        cases = f"flow:{bench.scaled(40)}:41:0", f"effect:{bench.scaled(2000)}"
        flow, effect = bench.in_process(US, *cases, folder=folder)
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
    """A new folder whose store holds so many jobs."""
    if count not in bench.kept:
        bench.kept[count] = _fill(bench, count)
    shutil.copytree(bench.kept[count] / "state", (folder := bench.folder()) / "state")
    # Or the disk would still be busy with the copy.
    os.sync()
    return folder


def _fill(bench: Bench, count: int) -> Path:
    """Run one real job with a tool call, and copy every row that it left under new ids."""
    folder = bench.folder()
    with bench.server(US, 1, folder=folder) as server:
        server.run(_SEED, {"text": script("seed", pay="a")}, "wired").raise_for_status()
        state_id = server.settled(_SEED)["state_id"]
        [receipt] = server.http.get("/receipts").json()["receipts"]
        # Killed workers might still hold the files, and a change of journal mode does not wait for them.
        server.process.terminate()
        server.process.wait()
    copied = multiply(folder, count, state_id, receipt["receipt_id"])
    expect((copied["jobs"], copied["receipts"]), (count, count))
    return folder


def multiply(folder: Path, count: int, state_id: str, receipt_id: str = "no receipt") -> dict[str, int]:
    """Copy the rows of a store's only job so many times. Returns how many each table has gained."""
    # State ids and receipt ids sort by time. Action ids are the caller's, and fall all over their index.
    new_ids = {
        state_id: f"printf('{state_id[:13]}-7000-8000-%012d', n)",
        receipt_id: "printf('rcpt_%032d', n)",
        _SEED: "printf('%08x', n * 2654435761 % 4294967296)",
    }
    copied = {}
    for path in (folder / "state").glob("*.sqlite3"):
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.executescript(
                "PRAGMA journal_mode = OFF; PRAGMA cache_size = -200000; CREATE TEMP TABLE ids AS "
                f"WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {count}) "
                f"SELECT {', '.join(f'{new} AS [{old}]' for old, new in new_ids.items())} FROM copies"
            )
            for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                copied[table] = _copy_rows(database, table, list(new_ids))
            database.execute("PRAGMA journal_mode = WAL")
    # Or the disk would still be busy with the copies.
    os.sync()
    return copied


def _copy_rows(database: sqlite3.Connection, table: str, old_ids: list[str]) -> int:
    columns = [name for _, name, *_ in database.execute(f"PRAGMA table_info({table})") if name != "id"]
    if "state_id" not in columns and "flow_uuid" not in columns:
        return 0
    database.execute(f"CREATE TEMP TABLE seed_{table} AS SELECT * FROM {table}")
    values = []
    for value in columns:
        seen = str(database.execute(f"SELECT {value} FROM {table}").fetchall())
        for old in filter(seen.__contains__, old_ids):
            value = f"replace({value}, '{old}', [{old}])"
        values.append(value)
    return database.execute(
        f"INSERT INTO {table} ({', '.join(columns)}) SELECT {', '.join(values)} FROM ids CROSS JOIN seed_{table}"
    ).rowcount


ROWS = (stored,)
