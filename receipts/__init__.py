"""The effect ledger: a receipt for every side effect, so that none happens twice."""

from crewledger.receipts.ledger import Ledger
from crewledger.receipts.receipt import AlreadySettled, OutcomeUncertain, PayloadConflict, Receipt
from crewledger.receipts.support.errors import (
    ApprovalConflict,
    IncompatibleStore,
    NotApplied,
    SelfApproval,
    StoreError,
    UnknownApproval,
    UnknownReceipt,
    UnstorableValue,
    WrongResult,
)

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
    "WrongResult",
]
