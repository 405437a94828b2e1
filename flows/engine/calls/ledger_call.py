"""Making one effect under the ledger: its intent, its body, and the record of how it ended."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from typing_extensions import Unpack

from crewledger.flows.engine.calls import gate, operation_ids, outcomes, recorded, result_types, undo_plans
from crewledger.flows.engine.calls.invocation import Call, report_end
from crewledger.flows.engine.calls.reported_failures import raise_if_failed
from crewledger.flows.engine.contact.facts import contact_of, may_have_changed_world
from crewledger.flows.engine.memory import recording, skipping
from crewledger.flows.engine.memory.watch import Watch
from crewledger.flows.engine.recovery import uncertainty
from crewledger.flows.engine.scopes.control import TAKEN, Halt, needs_review
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.store.record_body import RecordBody
from crewledger.flows.store.records import Record
from crewledger.receipts import NotApplied, OutcomeUncertain, Receipt, StoreError, UnstorableValue, WrongResult
from crewledger.receipts.receipt import Intent, Origin, Undone
from crewledger.receipts.support.errors import ApprovalRequired, Fenced
from crewledger.receipts.support.procedure import Procedure


class LedgerCall:
    def __init__(self, scope: Scope, call: Call, record: Record, operation_id: str) -> None:
        self.scope, self.call, self.record, self.operation_id = scope, call, record, operation_id
        self.run = scope.run
        self.watch: Watch | None = None
        self._writes: list[Any] = []
        self.result: Any = None
        self.error: BaseException | None = None
        #: Whether it raised, and was seen to have changed nothing.
        self.harmless = False

    def through_ledger(self, earlier: Record | None) -> Procedure[Any]:
        run, call, scope = self.run, self.call, self.scope
        intent = Intent(
            self.operation_id,
            call.identity.payload,
            perform=self.body,
            reconcile=partial(self.ask, call.call_policy.reconcile) if call.call_policy.reconcile else None,
            idempotent=call.call_policy.idempotent,
            name=call.name,
            origin=Origin(run.job.id, self.record.key, run.job.fence, run.job.action_id, run.job.crew_id),
            gated=self.record.body["gated"],
            writes=lambda: self.writes() or {},
            owns=self.owns,
            changed_nothing=self.changed_nothing,
            while_waiting=scope.check,
            scrub=run.scrub,
            result_schema=result_types.schema_of(call.code.function),
            undo_json=undo_plans.prepare(scope, call) if call.call_policy.compensate else None,
        )
        run.boundary("before-intent", self.record)
        try:
            receipt = yield from self.apply(intent)
        except Exception as error:
            self.writes()
            self.fail(error, earlier)
            raise
        except BaseException as error:
            self.writes()
            if error is self.error:
                # The effect was cancelled, as by `asyncio.wait_for`, and its caller may try again.
                operation_ids.keep_for_retry(scope, call, self.operation_id, error)
            if isinstance(error, asyncio.CancelledError) and not run.control.halt:
                self.finish(
                    outcomes.raised(run, error), cancelled=True, happened=error is self.error, writes=self.writes()
                )
            raise
        run.boundary("after-receipt", self.record)
        run.raised_effects.pop((call.name, call.identity), None)
        writes = earlier.body.get("writes") if earlier and not self.watch else self.writes()
        if receipt.recovered and not (self.watch or run.journal.holds_format_1) and _was_cut_short(earlier, receipt):
            writes = recording.of_work_cut_short(scope, call.code)
        try:
            if receipt.recovered:
                if earlier and "contact" in earlier.body:
                    self.record.body["contact"] = earlier.body["contact"]
                yield from self.recover(receipt, None if self.watch else writes)
            elif receipt.unstorable:
                run.unstored[self.operation_id] = self.result
        except UnstorableValue as refusal:
            scope.abort(needs_review("UnstorableValue", f"effect {call.name!r} cannot be replayed: {refusal}"))
        except WrongResult as misfit:
            scope.abort(needs_review("UnstorableValue", f"{misfit}, then resume"))
        outcome = outcomes.returned(run, self.record, self.result)
        if receipt.resolved_by:
            outcome["resolved_at"] = receipt.updated_at
        if not may_have_changed_world(run.journal, self.record):
            operation_ids.note_in_rounds(scope, call, self.record.key, None)
        self.finish(outcome, happened=True, writes=writes, receipt_id=receipt.receipt_id, recovered=receipt.recovered)
        return self.result

    def apply(self, intent: Intent) -> Procedure[Receipt]:
        while True:
            try:
                return (yield from self.run.ledger.apply(intent))
            except Undone as undone:
                self.operation_id = self.scope.operation_id = self.record.ref = undone.next_operation_id
                self.run.recorder.put(self.record)
                intent = replace(intent, operation_id=self.operation_id)
                continue
            except ApprovalRequired:
                pass
            yield from gate.ask(self.scope, self.call, intent)

    def owns(self, receipt: Receipt) -> bool:
        """An operation id that is no business key was found by this call's identity, so its receipt is this call's."""
        call = self.call
        if "accepted_as" in self.record.body:
            return True
        repeats = not call.call_policy.operation_id or self.run.raised_effects.get((call.name, call.identity))
        return call.identity.owns(receipt, self.run.job.id, repeats=bool(repeats))

    def declined(self, why: str) -> NotApplied:
        """An observer that was told of the intent must hear that nothing came of it."""
        error = NotApplied(why)
        self.run.boundary("after-effect", self.record, call_policy=self.call.call_policy, outcome=error)
        return error

    def body(self) -> Procedure[Any]:
        self.run.boundary("after-intent", self.record, call_policy=self.call.call_policy)
        try:
            # An approved effect goes ahead even if the job is being set aside, since its approval is now spent.
            if not (self.record.body["gated"] and (halt := self.run.control.halt) and halt.kind == "parked"):
                self.scope.check()
        except Exception as stop:
            raise self.declined("the job was stopped before the effect began") from stop
        if self.record.body["gated"] and gate.payload_changed(self.call):
            raise self.declined("the arguments were changed after they were approved")
        self.watch = self.watch or Watch(self.scope, self.call.code)
        self.watch.enter()
        with self.run.control.changed:
            self.run.work.performing.add(self.scope)
        try:
            self.result = yield from recorded.inside(self.scope, self.call.body)
            raise_if_failed(self.scope, self.result)
        except BaseException as error:
            self.error = error
            self.run.boundary("after-effect", self.record, call_policy=self.call.call_policy, outcome=error)
            raise
        # Collect its writes now, since other code may run before the receipt is stored.
        self.writes()
        self.run.boundary("after-effect", self.record, call_policy=self.call.call_policy, outcome=self.result)
        return self.result

    def changed_nothing(self, error: BaseException) -> bool:
        """Only an undeclared tool is judged by its contact. If it was cancelled or left a thread, more may come."""
        at_rest = isinstance(error, Exception) and self.scope not in self.run.work.handed_over
        if self.record.body.get("undeclared") and error is self.error and at_rest:
            # After a stop it is entered again under the same key, so the calls inside it replay.
            stopped = self.scope.aborted
            self.harmless = not (
                contact_of(self.record) if stopped else may_have_changed_world(self.run.journal, self.record)
            )
        return self.harmless

    def ask(self, reconcile: Callable[..., Any]) -> Procedure[Any]:
        # `reconcile` may write to the state in place of the effect that was cut short, so watch it too.
        self.watch = Watch(self.scope, self.call.code)
        with self.scope.off_the_record().current():
            result = yield partial(self.call.arguments.pass_to, reconcile)
        self.run.unstored[self.operation_id] = self.result = result
        return result

    def writes(self) -> Any:
        if self.watch and not self._writes:
            self._writes.append(recorded.writes_of(self.watch, self.result))
        return self._writes[0] if self._writes else None

    def recover(self, receipt: Receipt, writes: Any) -> Procedure[None]:
        """Take the result and the writes of an effect that happened in an earlier try, or in another job."""
        run, record, parent = self.run, self.record, self.scope.parent
        assert parent
        if not receipt.unstorable:
            record.body["result"] = json.loads(receipt.result_json or "null")
        yield from skipping.restore(parent, record, self.call.code, writes, self.call.again)
        record.body.pop("result", None)
        if held := [run.unstored[key] for key in (self.operation_id, record.key) if key in run.unstored]:
            self.result = held[0]
        elif receipt.unstorable:
            self.result = skipping.missing_result(parent, record, receipt.unstorable, receipt.receipt_id)
        else:
            self.result = result_types.result_of(receipt, self.call.code.function)

    def fail(self, error: Exception, earlier: Record | None) -> None:
        """Record an error that the caller is to be told of, or stop the job where it must not go on."""
        run, call, scope = self.run, self.call, self.scope
        if scope.aborted:
            scope.check()
        own = error is self.error
        if not own and isinstance(error, Fenced | StoreError):
            run.recorder.lose(error)
            scope.abort(TAKEN)
        if not own and isinstance(error, OutcomeUncertain) and self.operation_id not in run.raised_effects.values():
            left = earlier and earlier.body.get("left_for_approval")
            why = (
                gate.left_halfway(error.receipt)
                if left
                else uncertainty.unresolved([error.receipt], {self.record.key: earlier} if earlier else None)
            )
            scope.abort(Halt("failed", "needs_review", why, (error.receipt,)))
        happened = not (isinstance(error, NotApplied) or self.harmless) if own else isinstance(error, OutcomeUncertain)
        if happened:
            operation_ids.keep_for_retry(scope, call, self.operation_id, error)
        else:
            operation_ids.note_in_rounds(scope, call, self.record.key, None)
        self.finish(outcomes.raised(run, error), happened=happened, writes=self.writes())

    def finish(self, outcome: RecordBody, **details: Unpack[RecordBody]) -> None:
        self.call.identity.note_changes()
        with self.run.lock:
            self.run.finish(self.record, outcome | details)
            report_end(self.scope, self.record, None)
        self.run.save(self.scope)
        self.run.control.exposed.discard(self.scope)
        self.run.boundary("after-save", self.record)
        self.scope.turns.note_return(self.scope, self.record)


def _was_cut_short(earlier: Record | None, receipt: Receipt) -> bool:
    """Whether a person resolved this call of this job, so that nothing recorded what it wrote."""
    return bool(earlier and earlier.key == receipt.call_key and not earlier.finished and receipt.writes_json is None)
