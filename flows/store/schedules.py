"""The `schedules` table: when each is next due, and its last run."""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime
from math import inf

from pydantic import BaseModel

from crewledger.flows.model.schedule import Schedule
from crewledger.flows.model.views import moment
from crewledger.receipts.db.database import Database, Row, Transaction

_OF_ONE = "WHERE crew_id = ? AND name = ?"


class ScheduledRun(BaseModel):
    action_id: str
    scheduled_for: datetime
    #: As in the job view, or "archived".
    status: str
    phase: str


class ScheduleView(BaseModel):
    crew_id: str
    name: str
    cron: str
    timezone: str
    #: In the past while its crew is paused, or no process that has it is running.
    next_run_at: datetime | None
    last_run: ScheduledRun | None
    #: The last of its times that was passed over, because the run before was still open.
    last_skipped_at: datetime | None


class SchedulesPage(BaseModel):
    schedules: list[ScheduleView]


def read_schedules(database: Database) -> dict[tuple[str, str], Row]:
    """By crew and name, with the `status` and `phase` of the last run."""
    sql = "SELECT schedules.*, status, phase FROM schedules LEFT JOIN jobs ON action_id = last_action_id"
    return {(row["crew_id"], row["name"]): row for row in database.read(sql)}


def list_schedules(database: Database) -> list[ScheduleView]:
    return [_view(row) for _, row in sorted(read_schedules(database).items()) if not row["removed"]]


def declare(database: Database, crew_id: str, schedule: Schedule, next_at: float, seen: Row | None) -> None:
    """Store the schedule as due at `next_at`, unless another process has moved it on since it was `seen`."""
    sql = (
        "INSERT INTO schedules (crew_id, name, cron, timezone, removed, next_at) VALUES (?, ?, ?, ?, 0, ?) "
        "ON CONFLICT (crew_id, name) DO UPDATE SET cron = excluded.cron, timezone = excluded.timezone, removed = 0, "
        "next_at = excluded.next_at WHERE COALESCE(schedules.next_at, 0) = ?"
    )
    values = (crew_id, schedule.name, schedule.cron, schedule.timezone, next_at, (seen and seen["next_at"]) or 0)
    database.write(lambda transaction: transaction.execute(sql, values).rowcount, lock_key="schedules")


def mark_removed(database: Database, keys: Collection[tuple[str, str]]) -> None:
    """The row stays, so that a run which is still open is known if the schedule comes back."""
    sql = f"UPDATE schedules SET removed = 1 {_OF_ONE}"
    database.write(lambda transaction: transaction.executemany(sql, keys), lock_key="schedules")


def advance(transaction: Transaction, seen: Row, due_at: float, next_at: float, action_id: str | None) -> bool:
    """Note that `due_at` has started this job, or with None was skipped. False if another process was first."""
    outcome = {"last_at": due_at, "last_action_id": action_id} if action_id else {"last_skipped_at": due_at}
    return bool(
        transaction.execute(
            f"UPDATE schedules SET {' = ?, '.join(outcome)} = ?, next_at = ? {_OF_ONE} AND next_at = ?",
            (*outcome.values(), next_at, seen["crew_id"], seen["name"], seen["next_at"]),
        ).rowcount
    )


def forget_missed_times(database: Database) -> None:
    """For a copy of a store. The original may have run the times that the copy would take for missed."""
    database.write(lambda transaction: transaction.execute("UPDATE schedules SET next_at = NULL").rowcount)


def _view(row: Row) -> ScheduleView:
    last_run = row["status"] and ScheduledRun(
        action_id=row["last_action_id"], scheduled_for=moment(row["last_at"]), status=row["status"], phase=row["phase"]
    )
    return ScheduleView(
        **{name: row[name] for name in ("crew_id", "name", "cron", "timezone")},
        next_run_at=None if row["next_at"] == inf else moment(row["next_at"]),
        last_run=last_run,
        last_skipped_at=moment(row["last_skipped_at"]),
    )
