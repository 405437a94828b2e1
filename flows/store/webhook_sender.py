"""Which process sends a store's webhooks, and how far it has queued the outbox for WEBHOOK_URL."""

from __future__ import annotations

import time

from crewledger.flows.store import deliveries, outbox
from crewledger.flows.store.deliveries import SERVER_URL, new_delivery
from crewledger.receipts.db.database import Database, Transaction

#: Of what happened while WEBHOOK_URL was unset, so much is sent when it is set again.
CATCH_UP_SECONDS = 86_400
_ENTRIES_AT_A_TIME = 500
_READ = "SELECT * FROM webhook_sender"
_CREATE = "INSERT INTO webhook_sender (singleton) VALUES ('') ON CONFLICT DO NOTHING"
_ENTRIES = (
    'SELECT state_id, action_id, crew_id, type AS kind, time AS "when" FROM outbox JOIN jobs USING (state_id) '
    "WHERE sequence > ? AND sequence <= ? AND time >= ? ORDER BY sequence"
)
_UNTOLD = (
    "SELECT 1 FROM deliveries WHERE state_id = ? AND due_at >= ? UNION ALL "
    "SELECT 1 FROM outbox, webhook_sender WHERE state_id = ? AND time >= ? AND time >= skip_before "
    "AND turned_off = 0 AND (sequence IS NULL OR sequence > position)"
)
_LOCK = "webhook sender"


def turn_on(database: Database) -> None:
    """Note that a server starts with WEBHOOK_URL. The first time, all that has happened before is passed over."""

    def write(transaction: Transaction) -> None:
        transaction.execute(_CREATE)
        [row] = transaction.execute(_READ).fetchall()
        if (skip_before := row["skip_before"]) is None:
            skip_before = time.time()
        elif row["turned_off"]:
            skip_before = max(skip_before, time.time() - CATCH_UP_SECONDS)
        transaction.execute("UPDATE webhook_sender SET skip_before = ?, turned_off = 0", [skip_before])

    if not was_on(database):
        database.write(write, lock_key=_LOCK)


def was_on(database: Database) -> bool:
    return bool(database.read(f"{_READ} WHERE turned_off = 0 AND skip_before IS NOT NULL"))


def turn_off(database: Database) -> None:
    if was_on(database):
        sql = "UPDATE webhook_sender SET turned_off = 1"
        database.write(lambda transaction: transaction.execute(sql).rowcount, lock_key=_LOCK)


def lead(database: Database, owner: str) -> bool:
    """Whether this owner is the sender. It becomes that if no other is known to be alive."""
    current = next((row["owner"] for row in database.read(_READ)), None)
    if current == owner or database.owners.alive(current):
        return current == owner

    def take_over(transaction: Transaction) -> bool:
        transaction.execute(_CREATE)
        sql = "UPDATE webhook_sender SET owner = ? WHERE COALESCE(owner, '') = ?"
        return bool(transaction.execute(sql, (owner, current or "")).rowcount)

    return database.write(take_over, lock_key=_LOCK)


def has_yet_to_tell(database: Database, state_id: str, due_since: float) -> bool:
    """Whether a webhook of the job is pending or has yet to be queued, leaving out those that fell due earlier."""
    return bool(database.read(_UNTOLD, (state_id, due_since) * 2))


def queue_new_entries(database: Database) -> bool:
    """Make a delivery to WEBHOOK_URL of each entry that is next in the outbox. Returns whether more may be waiting."""
    last, more = outbox.number_entries(database)
    if not database.read(f"{_READ} WHERE position < ?", [last]):
        return more

    def write(transaction: Transaction) -> bool:
        [sender] = transaction.execute(_READ).fetchall()
        upto = max(sender["position"], min(last, sender["position"] + _ENTRIES_AT_A_TIME))
        rows = transaction.execute(_ENTRIES, (sender["position"], upto, sender["skip_before"])).fetchall()
        deliveries.enqueue(transaction, ((new_delivery(**dict(row), url=SERVER_URL), None) for row in rows))
        behind = more or upto < last
        # Once the history has been passed, no clock decides what is sent.
        sql = "UPDATE webhook_sender SET position = ?, skip_before = ?, turned_off = 0"
        transaction.execute(sql, (upto, sender["skip_before"] if behind else 0))
        return behind

    return database.write(write, lock_key=_LOCK)
