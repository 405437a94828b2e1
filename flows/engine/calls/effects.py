"""Tool calls and declared effects. A call that the journal cannot answer goes to the ledger."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from crewledger.flows.engine.arguments import Arguments
from crewledger.flows.engine.call_policy import CallPolicy
from crewledger.flows.engine.calls import call_sites, context, gate, operation_ids, recorded
from crewledger.flows.engine.calls.invocation import Call, announce, report_end
from crewledger.flows.engine.calls.ledger_call import LedgerCall
from crewledger.flows.engine.calls.reported_failures import ReportedFailure
from crewledger.flows.engine.contact.facts import UNDECLARED, may_have_changed_world
from crewledger.flows.engine.matching.identity import Identity
from crewledger.flows.engine.memory import skipping
from crewledger.flows.engine.memory.watch import Code
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.store.record_body import RecordBody
from crewledger.flows.store.records import Record
from crewledger.receipts.support.procedure import Procedure


def tool_call(
    parent: Scope,
    name: str,
    call_policy: CallPolicy,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tool: Any = None,
) -> Procedure[Any]:
    arguments = Arguments(function, args, kwargs)
    receiver = tool if arguments.receiver is None else arguments.receiver
    identity = Identity(parent.run.journal, arguments.named, receiver, context.of_call(parent, function, receiver))
    body = partial(function, *args, **kwargs)
    code = _code(function, call_policy, arguments, tool)
    in_step = parent.record if call_policy.kind == "effect" and parent.kind == "step" else None
    site = call_sites.leading_to(getattr(function, "__name__", name), in_step.name) if in_step else None
    call = Call(name, call_policy, arguments, identity, body, tool, code, site)
    try:
        return (yield from (_effect if call_policy.kind == "effect" else _read)(parent, call))
    except ReportedFailure as failure:
        return failure.result


def _code(function: Callable[..., Any], call_policy: CallPolicy, arguments: Arguments, tool: Any) -> Code:
    roots = {"tool": tool, "self": arguments.receiver, "function": function}
    given = arguments.named | ({"reconcile": call_policy.reconcile} if call_policy.reconcile else {})
    return Code(function, {name: root for name, root in roots.items() if root is not None}, given)


def _read(parent: Scope, call: Call) -> Procedure[Any]:
    run = parent.run
    key, earlier = yield from call.locate(parent, "read")
    if earlier and run.journal.replays(earlier):
        return (yield from recorded.skip(parent, earlier, call.code, call.again))
    record = run.begin(key, "read", call.name, **call.identity.body())
    announce(parent, record, new=earlier is None)
    run.boundary("before-read", record)
    scope = call.scope(parent, record)

    def report(outcome: Any) -> RecordBody:
        call.identity.note_changes()
        return report_end(parent, record, outcome)

    return (yield from recorded.perform(scope, record, call.body, call.code, report))


def _effect(parent: Scope, call: Call) -> Procedure[Any]:
    run = parent.run
    business_key = call.call_policy.operation_id
    if callable(business_key):
        business_key = call.arguments.pass_to(business_key)
        if not isinstance(business_key, str):
            raise TypeError(f"operation_id of {call.name!r} must give a string, not {type(business_key).__name__}")
    key, earlier = yield from call.locate(parent, "effect")
    if earlier and _journal_answers(parent, earlier):
        return (yield from _replay(parent, call, earlier))
    skipping.require_nothing_missing(
        parent, call.code, call.name, has_happened=bool(earlier and earlier.body.get("happened"))
    )
    parent.end_dry_run()
    gated = bool(call.call_policy.approval) and (yield from gate.is_gated(parent, call, earlier))
    # Sync the calls around this effect first, or the next attempt could not find its record.
    if run.recorder.holds_records:
        run.save(parent)
    with run.lock:
        operation_id = (earlier and earlier.ref) or business_key or operation_ids.derive(parent, call, key)
        record = run.begin(key, "effect", call.name, ref=operation_id, **call.identity.body() | {"gated": gated})
        if call.site:
            record.body["site"] = call.site
        if call.call_policy is UNDECLARED and not (earlier and earlier.format == 1 and earlier.body.get("happened")):
            record.body["undeclared"] = True
        operation_ids.note_in_rounds(parent, call, key, operation_id)
        # An agent's tool always matches again, since its arguments come from a recorded answer.
        if parent.kind not in ("answer", "model"):
            call.identity.note_if_unmatchable(parent.key, record)
        if gated and not earlier and _was_asked_with_other_arguments(parent, call):
            why = f"the arguments of {call.name!r} came out differently on replay"
            run.journal.unmatchable.setdefault(parent.key, why)
    announce(parent, record, new=earlier is None)
    scope = call.scope(parent, record)
    scope.operation_id = operation_id
    run.control.enter(scope)
    run.control.exposed.add(scope)
    try:
        return (yield from LedgerCall(scope, call, record, operation_id).through_ledger(earlier))
    finally:
        with run.control.changed:
            run.work.performing.discard(scope)
            run.work.in_contact.discard(scope)
        run.control.leave(scope)


def _was_asked_with_other_arguments(parent: Scope, call: Call) -> bool:
    """If the job left memory again, every answer would only lead to another request."""
    earlier = (
        each for each in parent.run.journal.children[parent.key].values() if each.attempt < parent.run.job.attempt
    )
    return any(each.name == call.name and each.body.get("gated") and not each.finished for each in earlier)


def _journal_answers(parent: Scope, record: Record) -> bool:
    run = parent.run
    if "unstorable" in record.body and record.key not in run.unstored and record.ref:
        # Someone may have resolved the receipt with a result.
        return bool(run.ledger.get(record.ref).unstorable)
    if run.journal.replays(record) or not record.finished:
        return record.finished
    if not (record.ref and record.body.get("happened")) or record.body.get("cancelled"):
        return False
    # If no later call used this error, prefer the resolved receipt, or reconcile.
    receipt = run.ledger.get(record.ref)
    return receipt.status == "uncertain" and not receipt.recoverable


def _replay(parent: Scope, call: Call, record: Record) -> Procedure[Any]:
    changed = record.body.get("happened") and (
        record.status == "raised" or may_have_changed_world(parent.run.journal, record)
    )
    operation_id = record.ref if changed else None
    operation_ids.note_in_rounds(parent, call, record.key, operation_id)
    parent.run.raised_effects.pop((call.name, call.identity), None)
    try:
        return (yield from recorded.skip(parent, record, call.code, call.again))
    except (Exception, asyncio.CancelledError) as error:
        if operation_id and not parent.aborted:
            operation_ids.keep_for_retry(parent, call, operation_id, error)
        raise
