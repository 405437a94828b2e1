"""A person saying whether an uncertain effect happened."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from crewledger.flows.model.errors import InvalidRequest, UnknownId
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.phases import OWNED
from crewledger.flows.model.principal import current_actor
from crewledger.flows.model.request import checked_note, require_one_of
from crewledger.flows.service import compensation
from crewledger.flows.store.stores import Stores
from crewledger.receipts import Receipt, WrongResult
from crewledger.receipts.db.database import Transaction
from crewledger.receipts.resolutions import Outcome


def resolve(
    stores: Stores,
    receipt_id: str,
    outcome: Outcome,
    result: Any = ...,
    note: str | None = None,
    *,
    correct: bool = False,
    check: bool = True,
) -> Receipt:
    """Settle an uncertain effect or correct its resolution, and tell the jobs that it concerns."""
    require_one_of(outcome, ("applied", "not_applied"), "outcome")
    if not (isinstance(correct, bool) and isinstance(check, bool)):
        raise InvalidRequest("correct and check must each be True or False")
    note, actor = checked_note(note, "a note"), current_actor()
    try:
        receipt = stores.ledger.resolve(receipt_id, outcome, result, note, actor=actor, correct=correct, check=check)
    except WrongResult as misfit:
        raise InvalidRequest(str(misfit)) from None

    def unlist(job: JobState, _: Transaction) -> Sequence[Event] | None:
        rest = [effect for effect in job.uncertain_effects if effect.receipt_id != receipt.receipt_id]
        # A job that is executing makes its list from the ledger when its attempt ends.
        if job.phase in OWNED or rest == job.uncertain_effects:
            return None
        job.uncertain_effects = rest
        job.uncertain_outcome = job.uncertain_outcome and (job.cut_off or bool(rest))
        still_open = {effect.receipt_id for effect in rest}
        if job.error and receipt.receipt_id in job.stopped_by and still_open.isdisjoint(job.stopped_by):
            # The outcome is left to the receipt, where it may yet be corrected.
            message = f"the effect {receipt.name!r} has been resolved by {actor}"
            advice = "" if job.compensation else "; resume the job to go on"
            job.error = job.error.model_copy(update={"message": message + advice})
        return []

    # A job may have been archived since.
    for action_id in stores.states.listing_as_uncertain(receipt.receipt_id):
        with suppress(UnknownId):
            stores.states.change(action_id, "resolve", unlist)
    for state_id in {receipt.undo_by, receipt.state_id} - {None}:
        with suppress(UnknownId):
            action_id = compensation.undoer_of(stores, stores.states.by_state_id(str(state_id))).action_id
            if correct and outcome == "applied" and state_id == receipt.undo_by:
                compensation.note_applied(stores, action_id)
            compensation.catch_up(stores, action_id)
    return receipt
