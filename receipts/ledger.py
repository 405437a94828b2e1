"""Why an effect cannot happen twice.

An effect runs only after a statement that moves its receipt to `pending` has been synced, and only one caller can
make that move. From there the receipt goes to `applied`, to `not_applied` if the effect says that nothing happened,
and in every other case to `uncertain`, which nothing leaves without evidence.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import Self

from crewledger.receipts import codec
from crewledger.receipts.approvals import Approvals
from crewledger.receipts.db.database import (
    Database,
    is_url,
    ordered_id,
    require_cluster_extra,
    storable,
)
from crewledger.receipts.db.migrator import load_schema
from crewledger.receipts.db.sqlite import SQLiteDatabase
from crewledger.receipts.intents import applied_receipt, perform_claimed, record_intent
from crewledger.receipts.reading import ReceiptReader
from crewledger.receipts.receipt import (
    AlreadySettled,
    Intent,
    NotCorrectable,
    OutcomeUncertain,
    PayloadConflict,
    Receipt,
    Undone,
)
from crewledger.receipts.resolutions import Outcome, record_resolution, require_fit, result_if_none_is_given
from crewledger.receipts.support.errors import IncompatibleStore
from crewledger.receipts.support.procedure import Procedure, blocking, drive, drive_async

SCHEMA = load_schema("effect receipts", "crewledger.receipts.migrations")
MAX_OPERATION_ID = 512
#: The ledger of a state directory, and the file that names its store once that is in PostgreSQL.
LEDGER_FILE = "effect-receipts.sqlite3"
MEMBER_FILE = "postgresql-store-id"
_LONGEST_PAUSE = 0.05

_held_owners: ContextVar[frozenset[str]] = ContextVar("crewledger_held_owners", default=frozenset())


class Ledger(ReceiptReader):
    """Receipts in a SQLite file or at a postgresql:// URL, which any number of threads and processes may share."""

    def __init__(self, path: str | os.PathLike[str] | Database) -> None:
        self.database = _database_at(path) if isinstance(path, str | os.PathLike) else path
        self.store_id = SCHEMA.open(self.database, ordered_id())["store_id"]
        self.approvals = Approvals(self.database)
        file = Path(path).resolve() if isinstance(path, str | os.PathLike) and not is_url(path) else Path()
        self._migrated = file.name == LEDGER_FILE and file.with_name(MEMBER_FILE).exists()

    def apply_once(
        self,
        operation_id: str,
        payload: Any,
        perform: Callable[[str], Any],
        *,
        reconcile: Callable[[str], Any] | None = None,
        idempotent: bool = False,
        name: str = "",
    ) -> Receipt:
        """Call `perform(operation_id)` unless that has been done, and return the receipt.

        After a crash or an error the outcome is uncertain. `reconcile(operation_id)` then asks the outside system: it
        returns the result, or raises `NotApplied`. `idempotent` says that performing again with the same key is safe.
        """
        return drive(self._apply_once(operation_id, payload, perform, reconcile, idempotent, name))

    async def apply_once_async(
        self,
        operation_id: str,
        payload: Any,
        perform: Callable[[str], Any],
        *,
        reconcile: Callable[[str], Any] | None = None,
        idempotent: bool = False,
        name: str = "",
    ) -> Receipt:
        """`apply_once` for an event loop, on which `perform` and `reconcile` are called. They may return awaitables."""
        return await drive_async(self._apply_once(operation_id, payload, perform, reconcile, idempotent, name))

    def resolve(
        self,
        receipt_id: str,
        outcome: Outcome,
        result: Any = ...,
        note: str | None = None,
        *,
        actor: str = "unnamed",
        correct: bool = False,
        check: bool = True,
    ) -> Receipt:
        """Record what a person found out about an uncertain effect, named by its receipt id or operation id.

        `correct` replaces an earlier resolution. Without `check`, the result need not fit the return annotation.
        """
        if outcome not in ("applied", "not_applied"):
            raise ValueError(f"outcome must be 'applied' or 'not_applied', not {outcome!r}")
        if not isinstance(note, str | None):
            raise TypeError(f"a note is a string, not {type(note).__name__}")
        receipt = self.get(receipt_id)
        result = result_if_none_is_given(receipt) if result is ... else result
        result_json = codec.dumps(codec.encode(result, "result", finite=True)) if outcome == "applied" else None
        if check and outcome == "applied" and (correct or receipt.status == "uncertain" or receipt.unstorable):
            require_fit(receipt, result)
        if not self.database.write(
            lambda transaction: record_resolution(
                transaction, receipt, outcome, result_json, note, actor, correct=correct, checked=check
            )
        ):
            raise (NotCorrectable if correct else AlreadySettled)(self.get(receipt_id))
        return self.get(receipt.receipt_id)

    def forget(self, state_ids: Sequence[str], how: str, *, business_receipts: bool) -> None:
        """Drop the content of these jobs' settled receipts. Ids, hashes and outcomes stay, and still stop a repeat."""
        sql = (
            "UPDATE receipts SET payload_json = 'null', result_json = NULL, writes_json = NULL, error = NULL, "
            "note = NULL, undo_json = NULL, unstorable = CASE status WHEN 'applied' THEN ? END "
            "WHERE state_id = ? AND status IN ('applied', 'not_applied') AND operation_id LIKE ?"
        )
        rows = [(f"its result was {how}", job, "%" if business_receipts else f"{job}:%") for job in state_ids]
        self.database.write(lambda transaction: transaction.executemany(sql, rows))

    def raise_fence(self, state_id: str, fence: int) -> None:
        """From now on, refuse the intents of the job's attempts with a lower number."""
        self._change(
            "INSERT INTO fences (state_id, fence) VALUES (?, ?) "
            "ON CONFLICT (state_id) DO UPDATE SET fence = excluded.fence WHERE fences.fence < excluded.fence",
            (state_id, fence),
            lock_key=state_id,
        )

    def clear_fences(self) -> None:
        """Only for a copy of the ledger, in which no attempt can be alive."""
        self._change("DELETE FROM fences", ())

    def close(self) -> None:
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def apply(self, intent: Intent) -> Procedure[Receipt]:
        """The procedure behind `apply_once`. It returns an applied receipt even if the result could not be stored."""
        _check_operation_id(intent.operation_id)
        payload_hash = codec.digest(intent.payload)
        pause = 0.001
        while True:
            found = yield from blocking(partial(self._select, "WHERE operation_id = ?", [intent.operation_id]))
            seen = found[0] if found else None
            if seen and seen.undo_status not in (None, "not_applied"):
                yield from self._wait_for_undo(intent, seen)
                continue
            if seen and not (intent.owns(seen) if intent.owns else seen.payload_hash == payload_hash):
                raise PayloadConflict(seen)
            if seen and seen.status == "applied":
                return seen
            if seen and seen.status == "pending":
                if seen.owner in _held_owners.get():
                    raise RuntimeError(f"operation {intent.operation_id!r} was asked for from inside itself")
                intent.while_waiting()
                yield pause
                pause = min(pause * 2, _LONGEST_PAUSE)
            elif seen and seen.status == "uncertain" and not (intent.reconcile or intent.idempotent):
                raise OutcomeUncertain(seen)
            elif seen and seen.owner and not (yield from blocking(partial(self.database.owners.dead, seen.owner))):
                return (yield from self._look_without_claiming(intent, seen, seen.owner))
            elif receipt := (yield from self._claim_and_perform(intent, payload_hash, seen)):
                return receipt

    def _wait_for_undo(self, intent: Intent, effect: Receipt) -> Procedure[None]:
        """An effect whose undo has begun answers no call, unless that undo turns out to have done nothing."""
        undo = yield from blocking(partial(self.get, effect.undo_operation_id))
        if undo.status == "applied":
            raise Undone(effect)
        if undo.status == "uncertain":
            raise OutcomeUncertain(undo)
        if undo.owner in _held_owners.get():
            raise RuntimeError(f"operation {intent.operation_id!r} was asked for from inside its own undo")
        intent.while_waiting()
        yield _LONGEST_PAUSE

    def _apply_once(
        self,
        operation_id: str,
        payload: Any,
        perform: Callable[[str], Any],
        reconcile: Callable[[str], Any] | None,
        idempotent: bool,
        name: str,
    ) -> Procedure[Receipt]:
        if not callable(perform) or not (reconcile is None or callable(reconcile)):
            raise TypeError("perform, and reconcile if it is given, must be a function of the operation id")
        tree = codec.encode_payload(payload, finite=True)

        def keyed(function: Callable[[str], Any]) -> Procedure[Any]:
            result = yield partial(function, operation_id)
            return (yield partial(_awaited, result)) if inspect.isawaitable(result) else result

        ask = partial(keyed, reconcile) if reconcile else None
        try:
            receipt = yield from self.apply(Intent(operation_id, tree, partial(keyed, perform), ask, idempotent, name))
        except Undone as undone:
            return (
                yield from self._apply_once(undone.next_operation_id, payload, perform, reconcile, idempotent, name)
            )
        receipt.require_result()
        return receipt

    def _look_without_claiming(self, intent: Intent, seen: Receipt, owner: str) -> Procedure[Receipt]:
        """A silent owner may still perform the effect. So accept "applied" from `reconcile`, but not "not applied"."""
        if not intent.reconcile:
            raise OutcomeUncertain(seen)
        try:
            verdict = applied_receipt(intent, seen, (yield from intent.reconcile()), recovered=True)
        except Exception as error:
            raise OutcomeUncertain(seen) from error
        with suppress(OutcomeUncertain):
            yield from blocking(partial(self._settle, verdict, owner))
            return verdict
        return (yield from self.apply(intent))

    def _claim_and_perform(self, intent: Intent, payload_hash: str, seen: Receipt | None) -> Procedure[Receipt | None]:
        """Returns None if another caller claimed the receipt first."""
        if self._migrated:
            raise IncompatibleStore(f"{self.database.name} was migrated to PostgreSQL; give Ledger the database's URL")
        owner = self.database.owners.take()
        held = _held_owners.set(_held_owners.get() | {owner.token})
        reusable = False
        try:
            record = partial(record_intent, intent=intent, payload_hash=payload_hash, seen=seen, owner=owner.token)
            # Take the same lock as `raise_fence`, so that the two cannot race.
            lock_key = intent.origin.state_id if intent.origin else intent.operation_id
            claim = yield from blocking(partial(self.database.write, record, lock_key=lock_key))
            if claim is None:
                reusable = True
                return None
            verdict, error = yield from perform_claimed(
                intent, claim, in_doubt=bool(seen and seen.status == "uncertain")
            )
            yield from blocking(partial(self._settle, verdict, owner.token))
            reusable = True
            if error:
                raise error
            return verdict
        finally:
            _held_owners.reset(held)
            # If the outcome could not be written, ending the owner is what makes the receipt uncertain.
            if reusable:
                self.database.owners.give_back(owner)
            else:
                owner.end()

    def _settle(self, verdict: Receipt, owner: str) -> None:
        if not self._change(
            "UPDATE receipts SET status = ?, result_json = ?, unstorable = ?, error = ?, writes_json = ?, "
            "undo_by = ?, undo_json = ?, updated_at = ?, owner = NULL "
            "WHERE receipt_id = ? AND status = 'pending' AND owner = ?",
            (
                *(verdict.status, verdict.result_json, storable(verdict.unstorable), storable(verdict.error)),
                *(verdict.writes_json, verdict.undo_by, verdict.undo_json),
                *(verdict.updated_at, verdict.receipt_id, owner),
            ),
            lock_key=verdict.receipt_id,
        ):
            raise OutcomeUncertain(verdict)

    def _change(self, sql: str, values: tuple[Any, ...], *, lock_key: str | None = None) -> bool:
        return self.database.write(
            lambda transaction: transaction.execute(sql, values).rowcount == 1, lock_key=lock_key
        )


def _database_at(place: str | os.PathLike[str]) -> Database:
    if not is_url(place):
        return SQLiteDatabase(Path(place))
    require_cluster_extra("psycopg")
    from crewledger.receipts.db.postgres.database import ledger_database

    return ledger_database(str(place))


async def _awaited(future: Awaitable[Any]) -> Any:
    return await future


def _check_operation_id(operation_id: str) -> None:
    if not isinstance(operation_id, str):
        raise TypeError(f"an operation id is a string, not {type(operation_id).__name__}")
    if not operation_id.strip() or len(operation_id) > MAX_OPERATION_ID or storable(operation_id) != operation_id:
        raise ValueError(f"an operation id is 1 to {MAX_OPERATION_ID} characters of valid text, and not blank")
