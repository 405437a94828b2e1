"""The operation id of an effect that has no business key. A repeat of a call gets the id of its first try."""

from __future__ import annotations

import hashlib

from crewledger.flows.engine.calls.invocation import Call
from crewledger.flows.engine.recovery import uncertainty
from crewledger.flows.engine.scopes.control import needs_review
from crewledger.flows.engine.scopes.drift import receipt_to_reuse
from crewledger.flows.engine.scopes.guardrail_retries import Performed
from crewledger.flows.engine.scopes.scope import Scope


def keep_for_retry(scope: Scope, call: Call, operation_id: str, error: BaseException) -> None:
    """An effect that raised may still have happened, so send any equal call to the same receipt."""
    run = scope.run
    receipt = run.ledger.get(operation_id)
    with run.lock:
        run.raised_effects[call.name, call.identity] = operation_id
        run.effect_errors[id(error)] = (error, operation_id)
        if receipt.status == "uncertain" and all(e.receipt_id != receipt.receipt_id for e in run.job.uncertain_effects):
            run.job.uncertain_effects = [*run.job.uncertain_effects, *uncertainty.listed([receipt])]


def derive(parent: Scope, call: Call, key: str) -> str:
    run = parent.run
    if operation_id := run.raised_effects.get((call.name, call.identity)) or receipt_to_reuse(run, parent, key):
        return operation_id
    rounds = [scope.round for scope in parent.lineage() if scope.round]
    for round_ in rounds:
        if operation_id := round_.receipt_for(call.name, call.identity):
            return operation_id
    if key not in run.job.waived and any(round_.took_effect(call.name) for round_ in rounds):
        message = (
            f"after a guardrail's rejection, {parent.place()} called {call.name!r} again with other arguments, "
            "though it has already taken effect; resume the job to let the second call through"
        )
        parent.abort(needs_review("RepeatedEffect", message, waiver=key))
    return f"{run.job.id}:{hashlib.sha256(key.encode()).hexdigest()[:24]}"


def note_in_rounds(scope: Scope, call: Call, key: str, operation_id: str | None) -> None:
    for round_ in (outer.round for outer in scope.lineage() if outer.round):
        if operation_id:
            round_.performed[key] = Performed(call.name, call.identity, operation_id)
        else:
            round_.performed.pop(key, None)
