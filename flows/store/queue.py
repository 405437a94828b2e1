"""The queued jobs, and what keeps one from executing.

A lane is the queued jobs of one crew, priority, caller and concurrency key, oldest first. The index `jobs_in_queue` has
them in that order, so a query steps from lane to lane without reading the jobs in between.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from crewledger.flows.model.job import JobState
from crewledger.flows.model.phases import OWNED
from crewledger.flows.model.plans import ConcurrencyLimits
from crewledger.flows.store.locks import lock
from crewledger.flows.store.pauses import is_paused
from crewledger.flows.store.session_turns import lock_session
from crewledger.receipts.db.database import Database, Row, Transaction, where

_LANE = ("crew_id", "priority", "caller", "concurrency_key")
_INDEX_ORDER = ("crew_id", "priority DESC", "caller", "concurrency_key", "state_id")
_QUEUED = "FROM jobs WHERE phase || '' = 'queued'"
_READY = f"{_QUEUED} AND blocked = 0"
_OWNED = f"FROM jobs WHERE phase IN ({', '.join(map(repr, OWNED))})"

#: The first values of a lane: nothing, or a crew and a priority, then a caller, then a key.
Path = tuple[str | int, ...]
Read = Callable[[str, Sequence[Any]], list[Row]]


class Queue:
    def __init__(self, database: Database) -> None:
        self._database = database

    def any_ready(self) -> bool:
        return bool(self._database.read(f"SELECT 1 {_READY} ORDER BY crew_id LIMIT 1"))

    def branches(self, path: Path) -> list[Row]:
        """Each crew, caller or key under `path`, as `name`, with its top `priority`. Older jobs come first."""
        column, order = _LANE[len(path)], ", ".join(_INDEX_ORDER[len(path) :])
        first = f"SELECT state_id {_READY} {_under(path)} {{}} ORDER BY {order} LIMIT 1"
        return self._database.read(
            f"WITH RECURSIVE heads (id) AS (SELECT ({first.format('')}) UNION ALL "
            f"SELECT ({first.format(f'AND {column} > previous.{column}')}) "
            "FROM heads JOIN jobs AS previous ON previous.state_id = heads.id) "
            f"SELECT {column} AS name, priority FROM heads JOIN jobs ON state_id = heads.id ORDER BY heads.id",
            path * 2,
        )

    def oldest(self, lane: Path, count: int) -> list[Row]:
        sql = f"SELECT action_id, fence {_READY} {_under(lane)} ORDER BY state_id LIMIT ?"
        return self._database.read(sql, [*lane, count])

    def priority_below(self, crew_id: str, priority: int, but_for_keys: Collection[str]) -> int | None:
        others = "AND concurrency_key <> ? " * len(but_for_keys)
        sql = f"SELECT priority {_READY} AND crew_id = ? AND priority < ? {others} ORDER BY priority DESC LIMIT 1"
        return next((row["priority"] for row in self._database.read(sql, [crew_id, priority, *but_for_keys])), None)

    def still_queued(self, action_ids: Collection[str]) -> set[str]:
        clause, values = where({"action_id IN ?": tuple(action_ids)})
        rows = self._database.read(f"SELECT action_id, phase FROM jobs {clause}", values)
        return {row["action_id"] for row in rows if row["phase"] == "queued"}

    def owned(self) -> list[Row]:
        """The jobs that an attempt is working on, which are those that count against a limit."""
        return self._database.read(f"SELECT action_id, crew_id, caller, concurrency_key, phase {_OWNED}")

    def has_queued(self, count: int, crew_id: str, caller: str, key: str | None = None) -> bool:
        """Whether the caller has so many jobs of the crew queued, with this key or with any."""
        with_key = "" if key is None else "AND concurrency_key = ?"
        sql = f"SELECT 1 {_QUEUED} AND blocked IN (0, 1) AND crew_id = ? AND caller = ? {with_key} LIMIT 1 OFFSET ?"
        return bool(self._database.read(sql, [crew_id, caller, *([] if key is None else [key]), count - 1]))

    def is_blocked(self, job: JobState, limits: ConcurrencyLimits | None) -> bool:
        """Whether a limit or its session holds the job just now. Only `may_execute` decides."""
        return _is_blocked(self._database.read, job, limits)


def may_execute(transaction: Transaction, job: JobState, limits: ConcurrencyLimits | None) -> bool:
    """Whether this transaction may move the job to `executing`. The locks keep the answer true until it commits."""
    if is_paused(transaction, job.crew_id):
        return False
    if job.options.session_id:
        lock_session(transaction, job)
    if limits:
        lock(transaction, "limits", job.crew_id)
    return not _is_blocked(lambda sql, values: transaction.execute(sql, values).fetchall(), job, limits)


def _is_blocked(read: Read, job: JobState, limits: ConcurrencyLimits | None) -> bool:
    if job.options.session_id and read("SELECT 1 FROM jobs WHERE action_id = ? AND blocked = 1", [job.action_id]):
        return True
    if not limits:
        return False
    sql = f"SELECT concurrency_key {_OWNED} AND crew_id || '' = ? AND action_id <> ?"
    keys = [row["concurrency_key"] for row in read(sql, (job.crew_id, job.action_id))]
    return limits.is_full(keys) or job.options.concurrency_key in limits.full_keys(keys)


def _under(path: Path) -> str:
    return " ".join(f"AND {column} = ?" for column in _LANE[: len(path)])
