"""Which crew a state in a Flow's own persistence belongs to."""

from __future__ import annotations

import hashlib

from crewledger.receipts.db.database import Database

_OWNER = "SELECT crew_id FROM state_owners WHERE state_key = ?"
_CLAIM = "INSERT INTO state_owners (state_key, crew_id) VALUES (?, ?) ON CONFLICT (state_key) DO NOTHING"


def claim_state(database: Database, store: str, state_id: str, crew_id: str) -> bool:
    """Whether this crew owns the state, after claiming it if no crew did. The id may name a person, so is hashed."""
    key = hashlib.sha256(ascii((store, state_id)).encode()).hexdigest()
    if not (rows := database.read(_OWNER, [key])):
        database.write(lambda transaction: transaction.execute(_CLAIM, (key, crew_id)).rowcount, lock_key=key)
        rows = database.read(_OWNER, [key])
    return bool(rows[0]["crew_id"] == crew_id)
