"""The record of one side effect."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from crewledger.receipts import codec
from crewledger.receipts.errors import UnstorableValue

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
    #: Whether `reconcile` or an idempotency key can settle a doubt without a person.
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
    #: False only for the call that performed the effect.
    recovered: bool = True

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
