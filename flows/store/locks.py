"""Locks between the writes of different jobs, which PostgreSQL would otherwise run side by side."""

from __future__ import annotations

import zlib

from crewledger.receipts.db.database import Transaction

#: Subjects share so many rows for each purpose, which keeps the table small and free of users' text.
_ROWS = 256


def lock(transaction: Transaction, purpose: str, subject: str) -> None:
    """Held until the transaction ends. Later statements see all that the previous holder wrote."""
    name = f"{purpose} {zlib.crc32(subject.encode()) % _ROWS}"
    transaction.execute("INSERT INTO locks VALUES (?) ON CONFLICT (name) DO UPDATE SET name = excluded.name", [name])
