"""Running one attempt: take an owner, run the action Flow, and give the owner up."""

from __future__ import annotations

import contextvars
from contextlib import suppress

from crewledger.flows import seams
from crewledger.flows.engine.attempt import Attempt
from crewledger.flows.engine.scopes.control import TAKEN
from crewledger.flows.model.errors import UnknownId
from crewledger.flows.registry.entries import Registry
from crewledger.flows.service import children, recovery


def execute(attempt: Attempt, registry: Registry) -> None:
    """Run the job as far as it goes. After a StoreError the job is as if this process had died."""
    try:
        seams.install()
        from crewledger.flows.action_flow import ActionFlow
        from crewledger.flows.persistence import JobPersistence

        owners = attempt.stores.database.owners
        owner, reusable = owners.take(), False
        attempt.owner, attempt.user_context = owner.token, contextvars.copy_context()
        try:
            contextvars.Context().run(
                lambda: ActionFlow(attempt=attempt, registry=registry, persistence=JobPersistence.of(attempt)).kickoff()
            )
            # An owner that the job still names must end, so that the job is recovered.
            reusable = not attempt.claimed or (attempt.saved is not None and not attempt.saved.owner)
            if attempt.claimed and not attempt.saved:
                # A job that was rejected while it was held may be gone already.
                with suppress(UnknownId):
                    _report_stopped(attempt)
        finally:
            attempt.control.stop(TAKEN)
            if reusable:
                owners.give_back(owner)
            else:
                owner.end()
        if attempt.saved:
            children.advance_around(attempt.stores, attempt.saved)
    finally:
        attempt.control.end()


def _report_stopped(attempt: Attempt) -> None:
    """The job was taken from this attempt. If that was a cancel or a timeout, say that the work has stopped."""
    attempt.raise_if_store_failed()
    stores, action_id = attempt.stores, attempt.action_id
    still_ours = stores.states.get(action_id).owner == attempt.owner
    if still_ours and recovery.request_stop(stores, action_id, "timeout").phase == "cancelling":
        recovery.finish_stop(stores, action_id, cut_off=False, owner=attempt.owner)
        attempt.on_events()
