"""The job store and the ledger, opened as a pair."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from crewledger.flows.model.errors import UnknownId
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.principal import SYSTEM, current_actor
from crewledger.flows.model.waits import BY_PEOPLE
from crewledger.flows.store import waits
from crewledger.flows.store.events import StoredEvent, read_events
from crewledger.flows.store.pauses import Pauses
from crewledger.flows.store.queue import Queue
from crewledger.flows.store.records import Record, read_records
from crewledger.flows.store.states import States
from crewledger.flows.store.tokens import Tokens
from crewledger.receipts import Ledger, audit
from crewledger.receipts.db.database import Database, Transaction


class Stores:
    def __init__(self, database: Database, ledger: Ledger) -> None:
        self.database = database
        self.ledger = ledger
        self.states = States(database)
        self.queue = Queue(database)
        self.pauses = Pauses(database)
        self.tokens = Tokens(database)

    def close(self) -> None:
        self.database.close()
        self.ledger.close()

    def check(self) -> None:
        """Raise a StoreError unless both databases can be read, and written if the last write to one failed."""
        for database in (self.database, self.ledger.database):
            database.check()

    def find(self, any_id: str, *, to_continue: bool = False) -> JobState:
        """The job with this action id or state id."""
        for look_up in (partial(self.states.get, to_continue=to_continue), self.states.by_state_id):
            with suppress(UnknownId):
                return look_up(any_id.strip())
        raise UnknownId(f"no job has the action id or state id {any_id.strip()[:300]!r}")

    def events(self, job: JobState, cursor: int = 0, limit: int = 1_000_000_000) -> list[StoredEvent]:
        return read_events(self.database, job.id, cursor, limit)

    def records(self, job: JobState) -> list[Record]:
        return read_records(self.database, job.id)

    def settle_wait(
        self,
        seen: JobState,
        key: str,
        result: Any,
        actor: str | None = None,
        also: Callable[[Transaction], None] | None = None,
    ) -> JobState:
        """Settle a wait, unless the job has been stopped, taken over or timed out since.

        An answer is audited, and `also` is written with it.
        """
        actor = actor or current_actor()

        def settle(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
            if job.fence != seen.fence or job.overdue():
                return None
            return _settle(job, transaction, key, result, actor, also)

        return self.states.change(seen.action_id, "settle_wait", settle)

    def settle_due_waits(self, job: JobState) -> JobState:
        return self.states.change(job.action_id, "settle_wait", settle_due)


def settle_due(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
    """For `States.change`: settle with None each wait of the job whose time has come."""
    events: list[Event] = []
    for wait in () if job.overdue() else job.due_waits():
        events += _settle(job, transaction, wait.key, None, SYSTEM, None) or []
    return events or None


def _settle(
    job: JobState,
    transaction: Transaction,
    key: str,
    result: Any,
    actor: str,
    also: Callable[[Transaction], None] | None,
) -> list[Event] | None:
    is_question = (wait := job.wait(key)) and wait.kind in BY_PEOPLE
    if (events := waits.settle(job, transaction, key, result)) is not None and is_question:
        audit.record(transaction, actor, "answered", action_id=job.action_id, crew_id=job.crew_id, subject=key)
        if also:
            also(transaction)
    return events


def audit_entry(action: str, job: JobState, subject: str | None = None) -> Callable[[Transaction], None]:
    """The write that records the current actor doing this to the job, for the transaction that does it."""
    return partial(
        audit.record,
        actor=current_actor(),
        action=action,
        action_id=job.action_id,
        crew_id=job.crew_id,
        subject=subject,
    )
