"""The SQL of a `JobFilter`, and the tags that it looks at.

Text is searched for in the rows themselves. An index of it would slow every start, and hold a second copy to erase.
"""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from crewledger.flows.model.job import JobState
from crewledger.flows.model.job_filter import JobFilter
from crewledger.receipts.db.database import Database, Transaction, first_id_at, where
from crewledger.receipts.db.searching import containing

_TAGGED = "SELECT state_id FROM tags WHERE name = ? AND value = ?"


def save_tags(transaction: Transaction, job: JobState) -> None:
    if rows := [(job.id, name, value) for name, value in job.options.tags.items()]:
        transaction.executemany("INSERT INTO tags (state_id, name, value) VALUES (?, ?, ?)", rows)


def tagged(database: Database, tags: dict[str, str], at_a_time: int = 500) -> Iterator[tuple[str, ...]]:
    """The state ids of the jobs that have all these tags."""
    sql = " INTERSECT ".join([_TAGGED] * len(tags))
    state_ids = [row["state_id"] for row in database.read(sql, [part for tag in tags.items() for part in tag])]
    return (tuple(state_ids[start : start + at_a_time]) for start in range(0, len(state_ids), at_a_time))


def matching(
    wanted: JobFilter, *, crews: tuple[str, ...] | None = None, before: str | None = None, in_inputs: bool = False
) -> tuple[str, list[Any]]:
    """A WHERE clause for the `jobs` table, with its values. A search looks `in_inputs` only for those who may."""
    status = wanted.status or ("failed" if wanted.failure_class else None)
    # SQLite cannot know which filter is the narrowest. Nearly all jobs complete, so any other state is narrower
    # than a crew. Appending nothing to a column keeps its index from being chosen.
    narrow = {
        "parent": bool(wanted.parent),
        "tags": bool(wanted.tags),
        "phase": wanted.phase not in (None, "done"),
        "status": status not in (None, "completed"),
        "crew_id": bool(wanted.crew_id or crews),
    }
    is_undoing = wanted.phase == "compensating"
    narrowest = next((name for name in narrow if narrow[name]), None)

    def column(name: str) -> str:
        return name if narrowest in (None, name) else f"{name} || ''"

    clause, values = where(
        {
            "state_id < ?": before or "z",
            f"{column('status')} = ?": status,
            f"{column('phase')} = ?": None if is_undoing else wanted.phase,
            # A job that waits for a worker to undo it is stored as queued.
            f"{column('phase')} IN ?": ("queued", "compensating") if is_undoing else None,
            f"{column('crew_id')} = ?": wanted.crew_id,
            f"{column('crew_id')} IN ?": crews,
            "parent = ?": wanted.parent,
            "session_id = ?": wanted.session_id,
            "version = ?": wanted.version,
            "failure_class = ?": wanted.failure_class,
            "state_id >= ?": wanted.since and first_id_at(wanted.since.timestamp()),
            "created_ms >= ?": _milliseconds(wanted.since),
            "created_ms < ?": _milliseconds(wanted.until),
            "ended_ms >= ?": _milliseconds(wanted.ended_since),
        }
    )
    if wanted.phase in ("queued", "compensating"):
        clause += f" AND compensating = {int(is_undoing)}"
    for tag in wanted.tags.items():
        clause += f" AND state_id IN ({_TAGGED})"
        values += tag
    if wanted.search:
        places = [
            containing(wanted.search, ["action_id", "state_id"]),
            _in_table("tags", *containing(wanted.search, ["name || '=' || value"])),
            *([_in_table("inputs", *containing(wanted.search, json=["input_json"]))] if in_inputs else []),
        ]
        clause += f" AND ({' OR '.join(condition for condition, _ in places)})"
        values += [value for _, some in places for value in some]
    return clause, values


def _in_table(table: str, condition: str, values: list[str]) -> tuple[str, list[str]]:
    return f"EXISTS (SELECT 1 FROM {table} WHERE {table}.state_id = jobs.state_id AND {condition})", values


def _milliseconds(moment: datetime | None) -> int | None:
    return None if moment is None else int(moment.timestamp() * 1000)
