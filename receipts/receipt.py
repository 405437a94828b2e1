"""A side effect as a caller asks for it (`Intent`), its record (`Receipt`), and the errors about such a record."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from crewledger.receipts import codec
from crewledger.receipts.support.errors import UnstorableValue
from crewledger.receipts.support.procedure import Procedure

Status = Literal["pending", "applied", "not_applied", "uncertain"]


@dataclass(frozen=True)
class Origin:
    """The call of a job that asks for an effect."""

    state_id: str
    call: str
    fence: int
    action_id: str = ""
    crew_id: str = ""


@dataclass(frozen=True)
class Receipt:
    receipt_id: str
    operation_id: str
    name: str
    status: Status
    payload_hash: str
    payload_json: str
    result_json: str | None
    #: Why the result of an applied effect could not be kept.
    unstorable: str | None
    #: What the effect raised.
    error: str | None
    #: Whether `reconcile` or an idempotency key can settle an uncertain outcome without a person.
    recoverable: bool
    owner: str | None
    state_id: str | None
    call_key: str | None
    note: str | None
    created_at: float
    updated_at: float
    writes_json: str | None = None
    action_id: str | None = None
    crew_id: str | None = None
    #: The approval that was spent on it.
    approval_id: str | None = None
    #: The JSON Schema of the effect's return annotation.
    result_schema: str | None = None
    #: The person whose word its outcome is.
    resolved_by: str | None = None
    #: The job that performed it, if that job can undo it, and how the job finds the function for that.
    undo_by: str | None = None
    undo_json: str | None = None
    #: The stored status of its undo, once that has been tried.
    undo_status: Status | None = None
    #: On the receipt of an undo: that of the effect which it takes back.
    undoes: str | None = None
    #: False only for the call that performed the effect.
    recovered: bool = True

    @property
    def undone(self) -> bool:
        return self.undo_status == "applied"

    @property
    def undo_operation_id(self) -> str:
        return f"{self.undo_by}:undo:{self.receipt_id}"

    @cached_property
    def payload(self) -> Any:
        return codec.decode(json.loads(self.payload_json))

    @cached_property
    def result(self) -> Any:
        self.require_result()
        return None if self.result_json is None else codec.decode(json.loads(self.result_json))

    def require_result(self) -> None:
        if self.unstorable:
            raise UnstorableValue(
                f"operation {self.operation_id!r} was applied and will not be performed again, but {self.unstorable}; "
                f"resolve receipt {self.receipt_id} to give it a result"
            )


@dataclass(frozen=True)
class Intent:
    """One effect that a caller wants to have happened."""

    operation_id: str
    payload: codec.Tree
    perform: Callable[[], Procedure[Any]]
    reconcile: Callable[[], Procedure[Any]] | None = None
    idempotent: bool = False
    name: str = ""
    origin: Origin | None = None
    #: Whether recording the intent must spend an approval of the origin's job.
    gated: bool = False
    #: Gives what `perform` changed in its job's memory, which must not be lost while the result is kept.
    writes: Callable[[], codec.Tree] = lambda: None
    #: Asked once `perform` has raised: whether it is known to have changed nothing.
    changed_nothing: Callable[[BaseException], bool] = lambda _: False
    #: Whether a receipt under this operation id is for this very call. By default the payloads' hashes decide.
    owns: Callable[[Receipt], bool] | None = None
    #: Takes secrets out of an error's text before it is stored.
    scrub: Callable[[str], str] = str
    #: Called between looks at another owner's receipt; it ends the wait by raising.
    while_waiting: Callable[[], None] = lambda: None
    #: These three are kept on the receipt.
    result_schema: str | None = None
    undo_json: str | None = None
    undoes: str | None = None

    @property
    def undo_by(self) -> str | None:
        return self.origin.state_id if self.origin and self.undo_json else None


class ReceiptError(Exception):
    """An error about one receipt. `explanation` is a template over its fields."""

    explanation: str

    def __init__(self, receipt: Receipt) -> None:
        super().__init__(receipt)
        self.receipt = receipt
        self.receipt_id = receipt.receipt_id
        self.operation_id = receipt.operation_id

    def __str__(self) -> str:
        return self.explanation.format_map(vars(self.receipt))


class PayloadConflict(ReceiptError):
    """The operation id is bound to another payload. Nothing was performed."""

    explanation = "operation {operation_id!r} is bound to another payload; a different effect needs a new operation id"


class OutcomeUncertain(ReceiptError):
    """The effect may or may not have happened, so it was not performed again."""

    explanation = (
        "operation {operation_id!r} may or may not have happened and was not performed again; "
        "check the outside system, then resolve receipt {receipt_id}"
    )


class AlreadySettled(ReceiptError):
    """Only an uncertain receipt can be resolved."""

    explanation = "receipt {receipt_id} is {status}; only an uncertain receipt can be resolved"

    def __str__(self) -> str:
        by = self.receipt.resolved_by
        return super().__str__() + (f". {by} has resolved it; to replace that, send a correction" if by else "")


class NotCorrectable(AlreadySettled):
    """Only a person's resolution can be corrected."""

    def __str__(self) -> str:
        why = "an undo has acted on it" if self.receipt.resolved_by else "its outcome is not a person's resolution"
        return f"receipt {self.receipt_id} cannot be corrected, since {why}"


class Undone(ReceiptError):
    """The effect was applied and then undone. Whoever wants it to stand performs it anew, as `next_operation_id`."""

    explanation = "operation {operation_id!r} was undone"

    @property
    def next_operation_id(self) -> str:
        """A new id is a new idempotency key too, so the outside system does not answer with its old result."""
        return f"{self.operation_id.partition('~rcpt_')[0][:460]}~{self.receipt_id}"
