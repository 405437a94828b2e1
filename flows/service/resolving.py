"""A person saying whether an uncertain effect happened."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from crewledger.flows.model.errors import UnknownId
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.phases import OWNED
from crewledger.flows.model.principal import current_actor
from crewledger.flows.model.request import checked_note, require_one_of
from crewledger.flows.store.stores import Stores
from crewledger.receipts import Receipt
from crewledger.receipts.db.database import Transaction


def resolve(
    stores: Stores,
    receipt_id: str,
    outcome: Literal["applied", "not_applied"],
    result: Any = None,
    note: str | None = None,
) -> Receipt:
    """Settle an uncertain effect, and take it off the jobs that list it."""
    require_one_of(outcome, ("applied", "not_applied"), "outcome")
    receipt = stores.ledger.resolve(receipt_id, outcome, result, checked_note(note, "a note"), actor=current_actor())

    def unlist(job: JobState, _: Transaction) -> Sequence[Event] | None:
        rest = [effect for effect in job.uncertain_effects if effect.receipt_id != receipt.receipt_id]
        # A job that is executing makes its list from the ledger when its attempt ends.
        if job.phase in OWNED or rest == job.uncertain_effects:
            return None
        job.uncertain_effects = rest
        return []

    for action_id in stores.states.listing_as_uncertain(receipt.receipt_id):
        # It may have been archived since.
        with suppress(UnknownId):
            stores.states.change(action_id, "resolve", unlist)
    return receipt
