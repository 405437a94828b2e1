"""What a call does when it needs a person's approval. Only the ledger decides whether it may go ahead."""

from __future__ import annotations

import asyncio
import logging
from functools import partial

from crewledger.flows.engine.calls.invocation import Call
from crewledger.flows.engine.scopes.control import Halt, needs_review
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.model.errors import Rejected
from crewledger.flows.model.principal import SYSTEM, is_local
from crewledger.flows.model.views import JobError, approval_error, moment
from crewledger.flows.model.waits import Wait
from crewledger.flows.store.records import PLAIN_CODE, Record
from crewledger.receipts import Receipt, UnstorableValue, codec
from crewledger.receipts.approvals import Approval
from crewledger.receipts.receipt import Intent
from crewledger.receipts.support.procedure import Procedure, blocking

log = logging.getLogger("crewledger")

#: A job that asks for the same call again after so many rejections is ended, so that it cannot ask for ever.
MAX_REJECTIONS = 3


def is_gated(parent: Scope, call: Call, earlier: Record | None) -> Procedure[bool]:
    """Whether a call needs approval. It does if it did in an earlier attempt, or if its test raises."""
    test = call.call_policy.approval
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
            codec.encode_payload(call.arguments.named)
        except UnstorableValue:
            message = (
                f"{call.name!r} needs approval, but one of its arguments has no stored form, so nobody could be shown "
                "what they approve; pass plain values, dataclasses or pydantic models"
            )
            parent.abort(needs_review("UnstorableValue", message))
    return gated


def payload_changed(call: Call) -> bool:
    """Whether something has altered the arguments in place since they were hashed."""
    return codec.digest(codec.encode(call.arguments.named, stand_in=codec.opaque)) != call.identity.payload_hash


def ask(scope: Scope, call: Call, intent: Intent) -> Procedure[None]:
    """The ledger has refused the call. Return once it is worth asking the ledger again, or raise or stop the job."""
    run = scope.run
    scope.check()
    rejections = yield from blocking(partial(run.ledger.approvals.rejections, intent))
    if len(rejections) >= MAX_REJECTIONS and all(each.call_key != scope.key for each in rejections):
        message = f"{call.name!r} was rejected {len(rejections)} times, and the job asked for the same call again"
        scope.abort(Halt("failed", "rejected", JobError(type="Rejected", message=message)))
    approval = yield from blocking(
        partial(
            run.ledger.approvals.request,
            intent,
            # A job's starter may not approve it. A local user is exempt, as they could make any token.
            started_by=[name for name in run.job.started_by if not is_local(name)],
            ttl=call.call_policy.approval_ttl,
        )
    )
    if approval.status == "approved":
        return
    yield from _stop_if_refused(scope, approval)
    with run.lock:
        for outer in scope.lineage():
            if outer is not scope and outer.record and outer.kind == "effect":
                outer.record.body["left_for_approval"] = True
                run.recorder.put(outer.record)
    latest = partial(run.ledger.approvals.get, approval.approval_id)
    try:
        yield from run.control.waiter.wait(scope, _wait_for(scope, approval), lambda: latest().status != "pending")
    except asyncio.CancelledError:
        if run.control.halt is None:
            # The caller has given up, so nobody should be asked any longer.
            run.control.exposed.discard(scope)
            yield from blocking(partial(run.ledger.approvals.lapse, approval, "withdrawn", SYSTEM))
        raise
    yield from _stop_if_refused(scope, (yield from blocking(latest)))


def left_halfway(receipt: Receipt) -> JobError:
    """The error for an effect that waited for an approval inside it. What it did before that is unknown."""
    message = (
        f"{receipt.name!r} was left halfway to wait for an approval inside it; if it is safe to enter again, resolve "
        f"receipt {receipt.receipt_id} as not_applied and resume. To spare this, gate that tool itself or mark it "
        "@resumable"
    )
    return JobError(type="OutcomeUncertain", message=message)


def _stop_if_refused(scope: Scope, approval: Approval) -> Procedure[None]:
    if approval.continued:
        raise Rejected(approval.name, approval.note)
    if approval.status == "expired":
        # Store the expiry now; once the job has ended, the approval would be stored as withdrawn.
        yield from blocking(partial(scope.run.ledger.approvals.lapse, approval, "expired", SYSTEM))
    if approval.status in ("expired", "rejected"):
        scope.abort(Halt("failed", "rejected", approval_error(approval)))


def _wait_for(scope: Scope, approval: Approval) -> Wait:
    """The wait as the job view lists it. The payload is shown only to those who may read approvals."""
    steps = (outer.record.name for outer in scope.lineage() if outer.record and outer.kind in PLAIN_CODE)
    return Wait.of(
        "approval",
        approval.approval_id,
        approval_id=approval.approval_id,
        name=approval.name,
        step=next(steps, None),
        task_id=scope.task.get("task_id"),
        expires_at=moment(approval.expires_at),
    )
