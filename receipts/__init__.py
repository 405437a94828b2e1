"""The effect ledger: a receipt for every side effect, so that none happens twice."""

from crewledger.receipts.errors import (
    AlreadySettled,
    ApprovalConflict,
    IncompatibleStore,
    NotApplied,
    OutcomeUncertain,
    PayloadConflict,
    SelfApproval,
    StoreError,
    UnknownApproval,
    UnknownReceipt,
    UnstorableValue,
)
from crewledger.receipts.ledger import Ledger
from crewledger.receipts.receipt import Receipt

__all__ = [
    "AlreadySettled",
    "ApprovalConflict",
    "IncompatibleStore",
    "Ledger",
    "NotApplied",
    "OutcomeUncertain",
    "PayloadConflict",
    "Receipt",
    "SelfApproval",
    "StoreError",
    "UnknownApproval",
    "UnknownReceipt",
    "UnstorableValue",
]
