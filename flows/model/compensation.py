"""What callers see of the undoing of a job's effects."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel

#: How a job ends once its effects are undone.
Cause = Literal["cancelled", "rejected", "failed"]


class Undo(BaseModel):
    #: The effect's name and receipt.
    name: str
    receipt_id: str
    #: The undo's own receipt, once it has been tried.
    undo_receipt_id: str | None
    #: "failed": the undo changed nothing. "uncertain": it may have. "effect_uncertain": the effect needs review first.
    status: Literal["pending", "undone", "failed", "uncertain", "effect_uncertain"]
    #: The type of what the undo raised. Its receipt has the text.
    error: str | None = None


class Compensation(BaseModel):
    status: Literal["running", "done", "incomplete"]
    cause: Cause
    #: Newest effect first.
    undos: list[Undo] = []
