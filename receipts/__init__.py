"""The effect ledger: a receipt for every side effect, so that none happens twice."""

from crewledger.receipts.errors import (
    AlreadySettled,
    IncompatibleStore,
    NotApplied,
    OutcomeUncertain,
    PayloadConflict,
    StoreError,
    UnknownReceipt,
    UnstorableValue,
)
from crewledger.receipts.ledger import Ledger
from crewledger.receipts.receipt import Receipt

__all__ = [
    "AlreadySettled",
    "IncompatibleStore",
    "Ledger",
    "NotApplied",
    "OutcomeUncertain",
    "PayloadConflict",
    "Receipt",
    "StoreError",
    "UnknownReceipt",
    "UnstorableValue",
]
