"""The queue of webhooks. Of those that one job has for one address, only the oldest pending one is ever due."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from crewledger.flows.model.addresses import Address
from crewledger.flows.model.deliveries import DeliveryStatus, DeliveryView
from crewledger.flows.model.views import moment
from crewledger.receipts import audit
from crewledger.receipts.db.database import Database, Row, Transaction, where

#: In place of an address, for the one that the server's settings name.
SERVER_URL = ""
SERVER_RECEIVER = "WEBHOOK_URL"
_COLUMNS = "delivery_id, state_id, action_id, crew_id, type, time, origin, url, attempts"
_IS_NEXT = (
    "NOT EXISTS (SELECT 1 FROM deliveries AS earlier WHERE earlier.state_id = deliveries.state_id "
    "AND earlier.id < deliveries.id AND earlier.url = deliveries.url AND earlier.due_at IS NOT NULL)"
)
_MOVE_QUEUE = "UPDATE deliveries SET due_at = ? WHERE state_id = ? AND url = ? AND due_at IS NOT NULL"


class Delivery(NamedTuple):
    delivery_id: str
    state_id: str
    action_id: str
    crew_id: str
    type: str
    time: float
    origin: str
    url: str
    attempts: int = 0


class Outcome(NamedTuple):
    delivery: Delivery
    #: None if it arrived.
    error: str | None = None
    #: None if it is not to be tried again.
    retry_at: float | None = None


def new_delivery(
    state_id: str, action_id: str, crew_id: str, kind: str, when: float, url: str, key: str = ""
) -> Delivery:
    """The id follows from `key`, or else from the time, so a restored backup sends the same webhook under the same."""
    digest = hashlib.sha256("\n".join([state_id, kind, url, key or repr(when)]).encode()).hexdigest()
    origin = url and Address.parse(url).origin
    return Delivery(f"msg_{digest[:32]}", state_id, action_id, crew_id, kind, when, origin, url)


def enqueue(transaction: Transaction, deliveries: Iterable[tuple[Delivery, str | None]]) -> None:
    """Each comes with the JSON that its body is made from, or with None if it tells of an entry of the outbox."""
    now = time.time()
    if rows := [(*delivery, now, data_json) for delivery, data_json in deliveries]:
        marks = ", ".join("?" * len(rows[0]))
        sql = f"INSERT INTO deliveries ({_COLUMNS}, due_at, data_json) VALUES ({marks}) ON CONFLICT DO NOTHING"
        transaction.executemany(sql, rows)


def due(database: Database, limit: int, except_origins: Sequence[str], except_urls: Sequence[str]) -> list[Delivery]:
    clause, values = where(
        {
            "due_at <= ?": time.time(),
            "origin NOT IN ?": tuple(except_origins) or None,
            "url NOT IN ?": tuple(except_urls) or None,
        }
    )
    sql = f"SELECT {_COLUMNS} FROM deliveries {clause} AND {_IS_NEXT} ORDER BY due_at LIMIT ?"
    return [Delivery(**dict(row)) for row in database.read(sql, [*values, limit])]


def read_data(database: Database, delivery: Delivery) -> str | None:
    """The JSON that its body is made from, which is null once the job's content is gone. None if it is gone itself."""
    rows = database.read(
        "SELECT COALESCE(data_json, job_json, 'null') AS data FROM deliveries "
        "LEFT JOIN outbox USING (state_id, type, time) WHERE delivery_id = ?",
        [delivery.delivery_id],
    )
    return str(rows[0]["data"]) if rows else None


def settle(database: Database, outcomes: Sequence[Outcome]) -> None:
    def write(transaction: Transaction) -> None:
        if arrived := [[each.delivery.delivery_id] for each in outcomes if each.error is None]:
            transaction.executemany("DELETE FROM deliveries WHERE delivery_id = ?", arrived)
        for delivery, error, retry_at in (each for each in outcomes if each.error is not None):
            sql = "UPDATE deliveries SET attempts = attempts + 1, error = ?, due_at = ? WHERE delivery_id = ?"
            transaction.execute(sql, (error, retry_at, delivery.delivery_id))
            if retry_at is not None:
                # Those behind it wait as long, so that `due` need not read past them.
                transaction.execute(_MOVE_QUEUE, (retry_at, delivery.state_id, delivery.url))

    database.write(write, lock_key="deliveries")


def page(
    database: Database,
    *,
    status: DeliveryStatus | None,
    action_id: str | None,
    crews: tuple[str, ...] | None,
    before: int | None,
    limit: int,
) -> list[tuple[int, DeliveryView]]:
    """Newest first, each with the number that `before` takes."""
    clause, values = where(_filters(status, action_id, crews) | {"id < ?": before})
    sql = f"SELECT id, {_COLUMNS}, due_at, error FROM deliveries {clause} ORDER BY id DESC LIMIT ?"
    return [(row["id"], _view(row)) for row in database.read(sql, [*values, limit])]


def count(database: Database) -> dict[DeliveryStatus, int]:
    [row] = database.read("SELECT COUNT(*) AS total, COUNT(due_at) AS pending FROM deliveries")
    return {"pending": row["pending"], "failed": row["total"] - row["pending"]}


def resend(
    database: Database, actor: str, *, delivery_id: str | None, action_id: str | None, crews: tuple[str, ...] | None
) -> int:
    """Make one delivery due now, or else all the failed ones, each with its attempts anew. Returns how many."""
    status: DeliveryStatus | None = "failed" if delivery_id is None else None
    clause, values = where(_filters(status, action_id, crews) | {"delivery_id = ?": delivery_id})

    def write(transaction: Transaction) -> int:
        now = time.time()
        sql = f"UPDATE deliveries SET attempts = 0, due_at = ? {clause} RETURNING {_COLUMNS}"
        found = [Delivery(**dict(row)) for row in transaction.execute(sql, [now, *values]).fetchall()]
        for each in found:
            transaction.execute(_MOVE_QUEUE, (now, each.state_id, each.url))
            about = {"action_id": each.action_id, "crew_id": each.crew_id, "subject": each.delivery_id}
            audit.record(transaction, actor, "resent", **about)
        return len(found)

    return database.write(write, lock_key="deliveries")


def forget_content(transaction: Transaction, state_id: str) -> None:
    """The endings and waits that are pending are still sent, with only the job's ids."""
    sql = "DELETE FROM deliveries WHERE state_id = ? AND (data_json IS NOT NULL OR due_at IS NULL)"
    transaction.execute(sql, [state_id])


def forget_addresses(transaction: Transaction, state_ids: Sequence[str]) -> None:
    """A job's own address may hold a secret or a name. Only what WEBHOOK_URL has yet to hear is left."""
    sql = "DELETE FROM deliveries WHERE state_id = ? AND (url <> '' OR due_at IS NULL)"
    transaction.executemany(sql, [(state_id,) for state_id in state_ids])


def _filters(status: DeliveryStatus | None, action_id: str | None, crews: tuple[str, ...] | None) -> dict[str, object]:
    return {
        "CASE WHEN due_at IS NULL THEN 'failed' ELSE 'pending' END = ?": status,
        "state_id = (SELECT state_id FROM jobs WHERE action_id = ?)": action_id,
        "crew_id IN ?": crews,
    }


def _view(row: Row) -> DeliveryView:
    return DeliveryView(
        **{name: row[name] for name in ("delivery_id", "type", "action_id", "crew_id", "attempts", "error")},
        receiver=row["origin"] or SERVER_RECEIVER,
        status="failed" if row["due_at"] is None else "pending",
        created_at=moment(row["time"]),
        next_attempt_at=moment(row["due_at"]),
    )
