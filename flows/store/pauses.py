"""Pauses. While a crew is paused, none of its jobs is claimed."""

from __future__ import annotations

import time
from collections.abc import Sequence
from datetime import datetime

from pydantic import BaseModel

from crewledger.flows.model.principal import SYSTEM, current_actor
from crewledger.flows.model.request import checked_id
from crewledger.flows.model.views import moment
from crewledger.receipts import audit
from crewledger.receipts.db.database import Database, Transaction

# No crew has an empty id.
_EVERY_CREW = ""
_IN_FORCE = "(ends_at IS NULL OR ends_at > ?)"


class Pause(BaseModel):
    #: None is every crew.
    crew_id: str | None
    paused_by: str
    since: datetime
    #: When a cooling-off time ends. None lasts until someone unpauses.
    until: datetime | None


class Pauses:
    def __init__(self, database: Database) -> None:
        self._database = database

    def pause(self, crew_id: str | None = None) -> None:
        actor, key = current_actor(), _key(crew_id)
        self._database.write(lambda transaction: _set_pause(transaction, key, actor, None))

    def unpause(self, crew_id: str | None = None) -> None:
        """Lift one crew's own pause, or with no crew every pause."""
        actor, key = current_actor(), _key(crew_id)

        def write(transaction: Transaction) -> None:
            if transaction.execute("DELETE FROM pauses WHERE ? IN (crew_id, '')", [key]).rowcount:
                audit.record(transaction, actor, "unpaused", crew_id=key or None)

        self._database.write(write)

    def in_force(self) -> list[Pause]:
        rows = self._database.read(f"SELECT * FROM pauses WHERE {_IN_FORCE} ORDER BY crew_id", [time.time()])
        return [
            Pause(
                crew_id=row["crew_id"] or None,
                paused_by=row["actor"],
                since=moment(row["began_at"]),
                until=moment(row["ends_at"]),
            )
            for row in rows
        ]

    def free(self, crew_ids: Sequence[str]) -> list[str]:
        """Those of the crews whose jobs may begin."""
        paused = {pause.crew_id for pause in self.in_force()}
        return [] if None in paused else [crew_id for crew_id in crew_ids if crew_id not in paused]

    def holds(self, crew_id: str) -> bool:
        return not self.free([crew_id])

    def count_failure(self, crew_id: str, *, limit: int, seconds: float) -> None:
        """Note a transient failure. The last of `limit` in a row pauses the crew for `seconds`."""

        def write(transaction: Transaction) -> None:
            transaction.execute(
                "INSERT INTO failure_streaks (crew_id, failures) VALUES (?, 1) "
                "ON CONFLICT (crew_id) DO UPDATE SET failures = failure_streaks.failures + 1",
                [crew_id],
            )
            full = "DELETE FROM failure_streaks WHERE crew_id = ? AND failures >= ?"
            if transaction.execute(full, (crew_id, limit)).rowcount:
                _set_pause(transaction, crew_id, SYSTEM, time.time() + seconds)

        self._database.write(write)

    def count_success(self, crew_id: str) -> None:
        if self._database.read("SELECT 1 FROM failure_streaks WHERE crew_id = ?", [crew_id]):
            sql = "DELETE FROM failure_streaks WHERE crew_id = ?"
            self._database.write(lambda transaction: transaction.execute(sql, [crew_id]).rowcount)


def is_paused(transaction: Transaction, crew_id: str) -> bool:
    sql = f"SELECT 1 FROM pauses WHERE crew_id IN (?, '') AND {_IN_FORCE}"
    return transaction.execute(sql, (crew_id, time.time())).fetchone() is not None


def _set_pause(transaction: Transaction, key: str, actor: str, ends_at: float | None) -> None:
    """A person's pause is never shortened to a cooling-off time."""
    if transaction.execute(
        "INSERT INTO pauses (crew_id, actor, began_at, ends_at) VALUES (?, ?, ?, ?) ON CONFLICT (crew_id) DO UPDATE "
        "SET actor = excluded.actor, began_at = excluded.began_at, ends_at = excluded.ends_at "
        "WHERE pauses.ends_at IS NOT NULL",
        (key, actor, time.time(), ends_at),
    ).rowcount:
        audit.record(transaction, actor, "paused", crew_id=key or None)


def _key(crew_id: str | None) -> str:
    return _EVERY_CREW if crew_id is None else checked_id(crew_id, "crew_id").strip()
