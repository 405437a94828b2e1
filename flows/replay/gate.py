"""What a call does when it needs a person's approval. Whether it may go ahead is for the ledger alone to say."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from crewledger.flows import wire
from crewledger.flows.authority.decisions import refusal
from crewledger.flows.authority.principal import SYSTEM, is_local
from crewledger.flows.job import JobError, moment
from crewledger.flows.replay.control import Halt, review
from crewledger.flows.replay.scope import Scope
from crewledger.flows.store.records import PLAIN_CODE, Record
from crewledger.receipts import Receipt, UnstorableValue, codec
from crewledger.receipts.approvals import Approval
from crewledger.receipts.intents import Intent
from crewledger.receipts.procedure import Procedure, blocking

if TYPE_CHECKING:
    from crewledger.flows.replay.effects import Call

log = logging.getLogger("crewledger")

#: How long calls that were made side by side get to arrive, so that all are listed and the approved ones can go ahead.
_GATHER_SECONDS = 0.15
#: How long code that could not simply be run again gets to finish, before the job parks under it.
_FINISH_SECONDS = 60.0
_LOOK_SECONDS = 0.03


def is_gated(parent: Scope, call: Call, earlier: Record | None) -> Procedure[bool]:
    """Once gated, always gated. A test that raises counts as a yes."""
    test = call.conduct.approval
    gated = bool(test)
    if callable(test) and not (earlier and earlier.body.get("gated")):
        try:
            with parent.off_the_record().current():
                gated = bool((yield partial(call.arguments.pass_to, test)))
        except Exception as error:
            parent.check()
            log.warning(
                "the approval test of %r raised %s, so the call needs approval", call.name, type(error).__name__
            )
    if gated:
        try:
            codec.encode(call.arguments.named, "payload")
        except UnstorableValue:
            message = (
                f"{call.name!r} needs approval, but one of its arguments has no stored form, so nobody could be shown "
                "what they approve; pass plain values, dataclasses or pydantic models"
            )
            parent.abort(review("UnstorableValue", message))
    return gated


def payload_changed(call: Call) -> bool:
    """Whether something has altered the arguments in place since they were hashed."""
    return codec.digest(codec.encode(call.arguments.named, stand_in=codec.opaque)) != call.payload_hash


def ask(scope: Scope, call: Call, intent: Intent) -> Procedure[None]:
    """The ledger has refused the call. Park or end the job, or return if the approval has come meanwhile."""
    run = scope.run
    scope.check()
    approval = yield from blocking(
        partial(
            run.ledger.approvals.request,
            intent,
            # Whoever holds the state directory could make any token, so the rule cannot bind them.
            started_by=[name for name in run.job.started_by if not is_local(name)],
            ttl=call.conduct.approval_ttl,
        )
    )
    if approval.status == "approved":
        return
    yield from _stop_if_refused(scope, approval)
    yield from _let_others_arrive(scope, approval)
    with run.lock:
        for outer in scope.lineage():
            if outer is not scope and outer.record and outer.kind == "effect":
                outer.record.body["left_for_approval"] = True
                run.recorder.put(outer.record)
    scope.abort(Halt("parked", "awaiting_approval", waiting_for=[_entry(scope, approval)]))


def left_halfway(receipt: Receipt) -> JobError:
    """Nothing says what an effect did before the gated call inside it, so it is not simply entered again."""
    message = (
        f"{receipt.name!r} was left halfway to wait for an approval inside it; if it is safe to enter again, resolve "
        f"receipt {receipt.receipt_id} as not_applied and resume. To spare this, gate that tool itself or mark it "
        "@resumable"
    )
    return JobError(type="OutcomeUncertain", message=message)


def _stop_if_refused(scope: Scope, approval: Approval) -> Procedure[None]:
    if approval.status == "expired":
        # Once the job has ended, it would be written down as withdrawn.
        yield from blocking(partial(scope.run.ledger.approvals.lapse, approval, "expired", SYSTEM))
    if approval.status in ("expired", "rejected"):
        scope.abort(Halt("failed", "rejected", refusal(approval)))


def _let_others_arrive(scope: Scope, approval: Approval) -> Procedure[None]:
    control, began = scope.run.control, time.monotonic()
    with control.changed:
        scope.run.at_gate.update(scope.lineage())
    # Called synchronously from an event loop, this wait would hold up the very code that it waits for.
    patience = _FINISH_SECONDS
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        patience *= (yield from blocking(threading.get_ident)) != threading.get_ident()
    while control.halt is None and not control.draining:
        with control.changed:
            busy = (control.in_flight & control.exposed) - scope.run.at_gate
        if time.monotonic() - began > max(_GATHER_SECONDS, patience if busy else 0):
            return
        yield _LOOK_SECONDS
        # The request is listed already, and a rejection must stop the code that is being waited for.
        latest = yield from blocking(partial(scope.run.ledger.approvals.get, approval.approval_id))
        yield from _stop_if_refused(scope, latest)


def _entry(scope: Scope, approval: Approval) -> dict[str, Any]:
    """The wait as the job view lists it. The payload is shown only to those who may read approvals."""
    steps = (outer.record.name for outer in scope.lineage() if outer.record and outer.kind in PLAIN_CODE)
    entry = {
        "kind": "approval",
        "request_id": approval.approval_id,
        "approval_id": approval.approval_id,
        "name": approval.name,
        "step": next(steps, None),
        "task_id": scope.task.get("task_id"),
        "expires_at": moment(approval.expires_at),
    }
    return dict(wire.coerce(entry))
