"""A person's word on an effect: checking the result that they give, and storing it."""

from __future__ import annotations

import json
import time
from typing import Any, Literal

from pydantic_core import PydanticSerializationError, to_jsonable_python

from crewledger.receipts import audit, codec
from crewledger.receipts.db.database import Transaction, storable
from crewledger.receipts.intents import release_dead_owner
from crewledger.receipts.receipt import Receipt
from crewledger.receipts.support.errors import WrongResult

Outcome = Literal["applied", "not_applied"]

_UNRESOLVED = "(status = 'uncertain' OR (unstorable IS NOT NULL AND ? = 'applied'))"
# Once an undo may have used a resolution, another one would misstate what was undone.
_CORRECTABLE = (
    "resolved_by IS NOT NULL AND NOT EXISTS (SELECT 1 FROM receipts AS undos WHERE undos.undoes = ? "
    "AND undos.status <> 'not_applied')"
)


def result_if_none_is_given(receipt: Receipt) -> Any:
    """A person may know that an effect happened and not what it said. For one that returns text, that is no text."""
    return "" if json.loads(receipt.result_schema or "{}").get("type") == "string" else None


def require_fit(receipt: Receipt, result: Any) -> None:
    """Refuse a result that the effect's return annotation rules out."""
    if not receipt.result_schema:
        return
    from jsonschema import Draft202012Validator, FormatChecker  # type: ignore[import-untyped]
    from jsonschema.exceptions import best_match  # type: ignore[import-untyped]
    from referencing import Registry

    try:
        plain = to_jsonable_python(result)
    except (PydanticSerializationError, ValueError):
        plain = codec.plain(codec.encode(result, "result"))
    # With an empty registry, no reference in a schema is fetched. Other formats are stricter than Python's types.
    schema, formats = json.loads(receipt.result_schema), FormatChecker(["date", "uuid"])
    validator = Draft202012Validator(schema, registry=Registry(), format_checker=formats)
    if problem := best_match(validator.iter_errors(plain)):
        place = f" at {problem.json_path}" if problem.absolute_path else ""
        hint = "; the result was given as text, so give JSON for any other type" if isinstance(result, str) else ""
        raise WrongResult(
            f"the result does not fit what {receipt.name!r} returns{place}: {problem.message[:300]}{hint}"
        )


def record_resolution(
    transaction: Transaction,
    receipt: Receipt,
    outcome: Outcome,
    result_json: str | None,
    note: str | None,
    actor: str,
    *,
    correct: bool,
    checked: bool,
) -> bool:
    """False if the receipt is not open to this: uncertain, or for a correction, resolved before."""
    release_dead_owner(transaction, receipt)
    guard, guarded = (_CORRECTABLE, receipt.receipt_id) if correct else (_UNRESOLVED, outcome)
    schema = receipt.result_schema if checked else None
    resolved = transaction.execute(
        "UPDATE receipts SET status = ?, result_json = ?, result_schema = ?, unstorable = NULL, note = ?, "
        f"resolved_by = ?, updated_at = ? WHERE receipt_id = ? AND {guard}",
        (outcome, result_json, schema, storable(note), actor, time.time(), receipt.receipt_id, guarded),
    ).rowcount
    if resolved:
        job = {"action_id": receipt.action_id, "crew_id": receipt.crew_id}
        audit.record(transaction, actor, "corrected" if correct else "resolved", subject=receipt.receipt_id, **job)
    return bool(resolved)
