"""Queries of the `jobs` table that parse no state, so they are cheap and work for archived and damaged jobs too."""

from __future__ import annotations

from collections.abc import Sequence

from crewledger.flows.model.errors import UnknownId
from crewledger.receipts.db.database import Database, Row, Transaction, first_id_at, storable, where


def entry(database: Database, any_id: str) -> Row:
    """The row of the job with this action id or state id."""
    for column in ("action_id", "state_id"):
        if rows := database.read(f"SELECT * FROM jobs WHERE {column} = ?", [storable(any_id)]):
            return rows[0]
    raise UnknownId(f"no job has the action id or state id {any_id[:300]!r}")


def at_work(database: Database, state_id: str) -> Row | None:
    """The row of a job that has neither ended nor begun to be undone."""
    sql = "SELECT * FROM jobs WHERE state_id = ? AND status = 'running' AND compensating = 0"
    return next(iter(database.read(sql, [state_id])), None)


def count(database: Database) -> int:
    return int(database.read("SELECT COUNT(*) AS jobs FROM jobs")[0]["jobs"])


def running(database: Database) -> list[str]:
    """The action ids of the jobs that have not ended, oldest first."""
    return _action_ids(database.read("SELECT action_id FROM jobs WHERE status = 'running' ORDER BY state_id"))


def forks_of(database: Database, action_id: str) -> list[Row]:
    return database.read("SELECT * FROM jobs WHERE forked_from = ? ORDER BY state_id", [action_id])


def revisions(database: Database, action_ids: list[str]) -> list[Row]:
    """The revision, status and phase of each job. Only PostgreSQL takes a list as one parameter."""
    return database.read("SELECT action_id, revision, status, phase FROM jobs WHERE action_id = ANY(?)", [action_ids])


def count_by_phase(database: Database, phases: Sequence[str]) -> list[Row]:
    """For each `crew_id` and `phase`, the number of `jobs`, and `since` when the stalest has been unchanged."""
    clause, values = where({"phase IN ?": tuple(phases)})
    return database.read(
        "SELECT crew_id, phase, COUNT(*) AS jobs, MIN(timestamp) AS since FROM jobs "
        f"JOIN flow_states ON flow_uuid = state_id {clause} GROUP BY crew_id, phase",
        values,
    )


def totals(database: Database, crews: tuple[str, ...] | None, since: int, period_seconds: int) -> list[Row]:
    """Counts and sums for each `crew_id`, `status` and `period` of creation. Periods are counted from 1970."""
    clause, values = where(
        {
            "state_id >= ?": first_id_at(since),
            "created_ms >= ?": since * 1000,
            "crew_id IN ?": crews,
            "status <> ?": "archived",
        }
    )
    return database.read(
        f"SELECT crew_id, status, created_ms / {period_seconds * 1000} AS period, COUNT(*) AS jobs, "
        "COUNT(ended_ms) AS ended, SUM(ended_ms - created_ms) AS milliseconds, COUNT(cost) AS priced, "
        f"SUM(cost) AS cost FROM jobs {clause} GROUP BY 3, 2, 1",
        values,
    )


def prunable(database: Database, ended_before: float, after: tuple[float, str], limit: int) -> list[Row]:
    """Oldest first. `after` is the `prunable_since` and `state_id` of the previous page's last row."""
    return database.read(
        "SELECT * FROM jobs WHERE prunable_since < ? AND (prunable_since, state_id) > (?, ?) "
        "AND phase <> 'needs_review' ORDER BY prunable_since, state_id LIMIT ?",
        [ended_before, *after, limit],
    )


def mark_pruned(transaction: Transaction, state_ids: list[str]) -> None:
    sql = "UPDATE jobs SET prunable_since = NULL WHERE state_id = ?"
    transaction.executemany(sql, [(state_id,) for state_id in state_ids])


def _action_ids(rows: list[Row]) -> list[str]:
    return [row["action_id"] for row in rows]
