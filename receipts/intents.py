"""The steps of one effect: claim its receipt, perform it, and work out the status that the receipt gets."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial
from typing import Any

from crewledger.receipts import codec
from crewledger.receipts.approvals import spend
from crewledger.receipts.db.database import Transaction, ordered_id, storable
from crewledger.receipts.receipt import Intent, OutcomeUncertain, Receipt, Status
from crewledger.receipts.support.errors import Fenced, NotApplied, UnstorableValue
from crewledger.receipts.support.procedure import Procedure


def record_intent(
    transaction: Transaction, intent: Intent, payload_hash: str, seen: Receipt | None, owner: str
) -> Receipt | None:
    """Move the receipt to pending, and spend its approval, if it is as it was seen and the job is not fenced."""
    origin, now = intent.origin, time.time()
    state_id, call_key, fence = (origin.state_id, origin.call, origin.fence) if origin else (None, None, 0)
    job = (origin.action_id, origin.crew_id) if origin else (None, None)
    recoverable = bool(intent.reconcile or intent.idempotent)
    fenced = "SELECT 1 FROM fences WHERE state_id = ? AND fence > ?"
    if seen is None:
        seen = Receipt(
            receipt_id=f"rcpt_{ordered_id().replace('-', '')}",
            operation_id=intent.operation_id,
            name=storable(intent.name) or "",
            status="pending",
            payload_hash=payload_hash,
            payload_json=codec.dumps(intent.payload),
            result_json=None,
            unstorable=None,
            error=None,
            recoverable=recoverable,
            owner=owner,
            state_id=state_id,
            call_key=call_key,
            note=None,
            created_at=now,
            updated_at=now,
            result_schema=intent.result_schema,
            undo_by=intent.undo_by,
            undo_json=intent.undo_json,
            undoes=intent.undoes,
        )
        cursor = transaction.execute(
            "INSERT INTO receipts (receipt_id, operation_id, name, status, payload_hash, payload_json, recoverable, "
            "owner, state_id, call_key, action_id, crew_id, created_at, updated_at, result_schema, undo_by, "
            "undo_json, undoes) SELECT ?, ?, ?, 'pending', ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ? "
            f"WHERE NOT EXISTS ({fenced}) ON CONFLICT (operation_id) DO NOTHING",
            (
                *(seen.receipt_id, seen.operation_id, seen.name, payload_hash, seen.payload_json, int(recoverable)),
                *(owner, state_id, call_key, *job, now, now),
                *(seen.result_schema, seen.undo_by, seen.undo_json, seen.undoes, state_id, fence),
            ),
        )
    else:
        release_dead_owner(transaction, seen)
        # The payload has the same hash, but may have been erased with the job that tried before.
        seen = replace(seen, payload_json=codec.dumps(intent.payload), result_schema=intent.result_schema)
        seen = replace(seen, resolved_by=None)
        # An uncertain effect may be the work of the job that tried before, and stays that job's to undo.
        if seen.status == "not_applied":
            seen = replace(seen, undo_by=intent.undo_by, undo_json=intent.undo_json)
        cursor = transaction.execute(
            "UPDATE receipts SET status = 'pending', recoverable = ?, owner = ?, state_id = COALESCE(?, state_id), "
            "call_key = COALESCE(?, call_key), action_id = COALESCE(?, action_id), crew_id = COALESCE(?, crew_id), "
            "payload_json = ?, updated_at = ?, result_schema = ?, undo_by = ?, undo_json = ?, resolved_by = NULL "
            f"WHERE receipt_id = ? AND status = ? AND NOT EXISTS ({fenced})",
            (
                *(int(recoverable), owner, state_id, call_key, *job, seen.payload_json, now),
                *(seen.result_schema, seen.undo_by, seen.undo_json),
                *(seen.receipt_id, seen.status, state_id, fence),
            ),
        )
    if cursor.rowcount == 1:
        if intent.gated:
            spend(transaction, state_id, seen, intent.name)
        return seen
    if transaction.execute(fenced, (state_id, fence)).fetchone():
        raise Fenced(f"job {state_id} has been stopped or taken over")
    return None


def release_dead_owner(transaction: Transaction, receipt: Receipt) -> None:
    """Write down that the receipt's owner was found dead, if it was."""
    if receipt.status == "uncertain" and receipt.owner:
        transaction.execute(
            "UPDATE receipts SET status = 'uncertain', owner = NULL "
            "WHERE receipt_id = ? AND status = 'pending' AND owner = ?",
            (receipt.receipt_id, receipt.owner),
        )


def perform_claimed(
    intent: Intent, claim: Receipt, *, in_doubt: bool
) -> Procedure[tuple[Receipt, BaseException | None]]:
    """Run the effect under its claim. Returns the receipt as it should be settled, and what to raise after that."""
    verdict, applied = partial(_verdict, claim), partial(applied_receipt, intent, claim)

    def described(error: BaseException) -> str:
        return intent.scrub(f"{type(error).__name__}: {error}")

    if in_doubt and intent.reconcile:
        try:
            return applied((yield from intent.reconcile()), recovered=True), None
        except NotApplied:
            in_doubt = False
        except BaseException as error:
            if not isinstance(error, Exception):
                return verdict("uncertain", error=claim.error), error
            doubt = OutcomeUncertain(verdict("uncertain", error=f"reconcile raised {described(error)}"))
            doubt.__cause__ = error
            return doubt.receipt, doubt

    began = False
    try:
        # Lets a cancellation that came during the claim land before the effect, where it leaves no doubt.
        yield lambda: None
        began = True
        result = yield from intent.perform()
    except BaseException as error:
        # A repeat that was not applied does not prove that the first try was not.
        nothing_happened = not in_doubt and (
            isinstance(error, NotApplied) or not began or intent.changed_nothing(error)
        )
        return verdict("not_applied" if nothing_happened else "uncertain", error=described(error)), error
    return applied(result, recovered=False), None


def _verdict(claim: Receipt, status: Status, **fields: Any) -> Receipt:
    return replace(claim, **{"status": status, "owner": None, "error": None, "updated_at": time.time(), **fields})


def applied_receipt(intent: Intent, claim: Receipt, result: Any, *, recovered: bool) -> Receipt:
    writes = intent.writes()
    claim = replace(claim, writes_json=None if writes is None else codec.dumps(writes))
    if not recovered and claim.undo_by != intent.undo_by:
        claim = replace(claim, undo_by=intent.undo_by, undo_json=intent.undo_json)
    try:
        # A job's live run never fails over a value, and its journal can hold NaN.
        tree = codec.encode(result, "its result", finite=intent.origin is None)
    except UnstorableValue as refusal:
        return _verdict(claim, "applied", unstorable=str(refusal), recovered=recovered)
    return _verdict(claim, "applied", result_json=codec.dumps(tree), recovered=recovered)
