"""Running totals, written with the change that they count. They outlast restarts and are the same in every process."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import inf

from crewledger.flows.model.job import Event, JobState
from crewledger.receipts.db.database import Database, Transaction

#: The upper bounds, in seconds, under which waits and durations are counted.
BUCKETS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 86_400, inf)
# One row for each total would make all the jobs of a crew wait for each other's commits.
_SHARDS = 16

#: Amounts by counter and label.
Counts = Mapping[tuple[str, str], float]


def count_change(
    transaction: Transaction, job: JobState, step: str, events: Sequence[Event], more: Counts | None = None
) -> None:
    counts = {**dict(_implied(job, step, events)), **(more or {})}
    shard = zlib.crc32(job.id.encode()) % _SHARDS
    # Sorted, so that two transactions take their rows in the same order.
    if rows := [(job.crew_id, *key, shard, amount) for key, amount in sorted(counts.items()) if amount]:
        transaction.executemany(
            "INSERT INTO counters (crew_id, name, label, shard, total) VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT (crew_id, name, label, shard) DO UPDATE SET total = counters.total + excluded.total",
            rows,
        )


def read_counters(database: Database) -> dict[str, dict[tuple[str, str], float]]:
    """Totals by crew."""
    totals: defaultdict[str, dict[tuple[str, str], float]] = defaultdict(dict)
    sql = "SELECT crew_id, name, label, SUM(total) AS total FROM counters GROUP BY crew_id, name, label"
    for row in database.read(sql):
        totals[row["crew_id"]][row["name"], row["label"]] = row["total"]
    return dict(totals)


def _implied(job: JobState, step: str, events: Sequence[Event]) -> Iterator[tuple[tuple[str, str], float]]:
    if step == "recover":
        yield ("recoveries", "resumed" if job.phase == "queued" else "needs_review"), 1
    for event in events:
        if event.name == "started" and job.started_at:
            start_at = job.options.start_at.timestamp() if job.options.start_at else 0
            yield from _observed("wait", job.started_at - max(job.created_at, start_at))
        elif event.name == job.status and job.finished_at:
            yield ("jobs", job.stage), 1
            yield from _observed("duration", job.finished_at - job.created_at)


def _observed(name: str, seconds: float) -> Iterator[tuple[tuple[str, str], float]]:
    yield (name, str(next(bound for bound in BUCKETS if seconds <= bound))), 1
    yield (name, "sum"), max(seconds, 0)
