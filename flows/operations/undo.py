"""Undoing a job's effects, newest first. Each undo goes through the ledger, under a receipt of its own."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from crewledger.flows.engine.arguments import Arguments
from crewledger.flows.engine.call_policy import CallPolicy, call_policy_of
from crewledger.flows.engine.calls import outcomes, recorded, result_types
from crewledger.flows.engine.calls.invocation import announce, report_end
from crewledger.flows.engine.calls.reported_failures import raise_if_failed
from crewledger.flows.engine.calls.undo_plans import UndoPlan, taken_by
from crewledger.flows.engine.contact.facts import UNDECLARED, may_have_changed_world
from crewledger.flows.engine.journal.undo_records import key_of_undo
from crewledger.flows.engine.scopes.control import TAKEN, Halt
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.operations.undo_lookup import Lookup
from crewledger.flows.registry.entries import Registry
from crewledger.flows.service import children, compensation
from crewledger.flows.store.stores import Stores
from crewledger.receipts import NotApplied, Receipt, StoreError, UnknownReceipt, UnstorableValue, codec
from crewledger.receipts.receipt import Intent, Origin
from crewledger.receipts.support.errors import Fenced
from crewledger.receipts.support.procedure import Procedure, drive

log = logging.getLogger("crewledger")

_BUDGETS = ("max_model_calls", "max_tool_calls", "max_tokens", "max_cost")
_PLAIN_TYPES = ("string", "integer", "boolean", "null")
#: Children that ran side by side are undone in turns, and the replay of each is kept meanwhile.
_LOOKUPS_KEPT = 64
#: Each undo saves the job's state, so a list of them all would make the time grow with its square. The ending has all.
_LISTED_MEANWHILE = 100


def undo_effects(root: Scope, stores: Stores, registry: Registry) -> dict[str, Any]:
    """Its unfinished children undo themselves first. An undo that fails does not hold up the others."""
    run, state = root.run, root.run.job.compensation
    assert state
    if run.job.children and (wait := children.wait_before_undoing(stores, run.job)):
        run.control.stop(Halt("parked", "waiting", waiting_for=[wait]))
        return {}
    entry = Lookup(run.job, stores, registry).entry
    # A spent budget may be why the job is undone, so only the policy's other rules hold.
    run.limits.policy = entry.policy.model_copy(update=dict.fromkeys(_BUDGETS))
    run.memory.serve(entry.target)
    earlier = {record.key: record for record in stores.records(run.job) if record.status != "superseded"}
    pairs = compensation.effects_and_undos(stores, run.job)
    performers = {state_id: number for number, state_id in enumerate(compensation.performers(stores, run.job))}
    state.undos = [compensation.view(*pair) for pair in pairs[:_LISTED_MEANWHILE]]

    @lru_cache(_LOOKUPS_KEPT)
    def lookup_in(state_id: str) -> Lookup:
        return Lookup(run.job if state_id == run.job.id else stores.states.by_state_id(state_id), stores, registry)

    for index, (effect, undo) in enumerate(pairs):
        if effect.undo_by and compensation.is_due(run.job, effect, undo):
            root.check()
            if last_try := earlier.get(key := key_of_undo(effect, performers[effect.undo_by])):
                run.journal.records[key] = last_try
            drive(_Undo(root, key, effect, partial(lookup_in, effect.undo_by)).through_ledger())
            if index < _LISTED_MEANWHILE:
                with run.lock:
                    state.undos[index] = compensation.view(effect, stores.ledger.get(effect.undo_operation_id))
    if left := sum(not effect.undone for effect, _ in compensation.effects_and_undos(stores, run.job)):
        log.warning("job %r has %d effects that are not undone; its view lists them", run.job.action_id, left)
    return {}


class _Undo:
    def __init__(self, root: Scope, key: str, effect: Receipt, lookup: Callable[[], Lookup]) -> None:
        self.run, self.effect = root.run, effect
        self.plan = UndoPlan.model_validate_json(effect.undo_json or "")
        self.payload = json.loads(effect.payload_json)
        self.stored: dict[str, codec.Tree] = self.payload["v"] if codec.FORM in self.payload else self.payload
        self.receiver: tuple[Any, ...] = ()
        self.arguments: dict[str, Any] = {}
        self.function: Callable[..., Any]
        self.call_policy: CallPolicy = UNDECLARED
        #: Why the undo cannot be called, if it cannot.
        self.obstacle: Exception | None = None
        try:
            self._prepare(lookup())
        except Exception as error:
            self.obstacle, self.arguments = error, {}
        root.check()
        shown = codec.encode(self.arguments, stand_in=codec.opaque)
        self.record = self.run.begin(key, "effect", self.plan.name, ref=effect.undo_operation_id)
        self.record.body |= {"arguments": shown, "undoes": effect.receipt_id}
        self.record.body["undeclared"] = self.call_policy is UNDECLARED
        self.scope = Scope(self.run, root, self.record)
        # If the function is itself declared an effect, this receipt is that effect's.
        self.scope.operation_id, self.scope.call_policy = effect.undo_operation_id, self.call_policy

    def _prepare(self, lookup: Lookup) -> None:
        plan, effect = self.plan, self.effect
        self.function = lookup.function(plan.function, plan, effect)
        self.arguments = {name: codec.decode(self.stored[name]) for name in taken_by(self.function, self.stored)}
        if "result" not in self.stored and taken_by(self.function, ["result"]):
            self.arguments["result"] = self._result(lookup)
        if plan.receiver:
            storable = {}
            for name, tree in self.stored.items():
                with suppress(UnstorableValue):
                    storable[name] = codec.decode(tree)
            self.receiver = (lookup.receiver(plan, effect, self.payload, storable),)
        if declared := call_policy_of(self.function):
            if self.run.limits.with_gate(declared, plan.name).approval:
                raise NotApplied(f"{plan.name!r} needs approval, and a job that is being undone cannot wait for one")
            self.call_policy = declared

    def _result(self, lookup: Lookup) -> Any:
        effect = self.effect
        schema = json.loads(effect.result_schema or "{}")
        if not (effect.resolved_by and schema) or (len(schema) == 1 and schema.get("type") in _PLAIN_TYPES):
            return effect.result
        return result_types.result_of(effect, lookup.function(self.plan.effect, self.plan, effect))

    def through_ledger(self) -> Procedure[None]:
        run, record, scope, job = self.run, self.record, self.scope, self.run.job
        intent = Intent(
            self.effect.undo_operation_id,
            record.body["arguments"],
            perform=self._body,
            reconcile=self._reconcile if self.call_policy.reconcile else None,
            idempotent=self.call_policy.idempotent,
            name=record.name,
            origin=Origin(job.id, record.key, job.fence, job.action_id, job.crew_id),
            # The effect's result may have been corrected since the last try.
            owns=lambda _: True,
            changed_nothing=self._changed_nothing,
            while_waiting=scope.check,
            scrub=run.scrub,
            undoes=self.effect.receipt_id,
        )
        announce(scope, record, new=True)
        run.control.enter(scope)
        run.control.exposed.add(scope)
        try:
            run.boundary("before-intent", record)
            receipt = yield from run.ledger.apply(intent)
            run.boundary("after-receipt", record)
            record.body |= {"result": json.loads(receipt.result_json or "null"), "recovered": receipt.recovered}
        except (Exception, SystemExit) as error:
            if isinstance(error, Fenced | StoreError):
                run.recorder.lose(error)
                scope.abort(TAKEN)
            record.body |= outcomes.raised(run, error)
        finally:
            run.work.performing.discard(scope)
            run.control.leave(scope)
        with run.lock:
            run.finish(record, {"receipt_id": run.ledger.get(intent.operation_id).receipt_id, **record.body})
            report_end(scope, record, None)
        run.save(scope)
        run.control.exposed.discard(scope)
        run.boundary("after-save", record)

    def _body(self) -> Procedure[Any]:
        run = self.run
        if self.obstacle:
            raise NotApplied(f"the undo could not be called: {self.obstacle}") from self.obstacle
        if done := self._done_under_its_own_key():
            return None if done.unstorable else done.result
        run.boundary("after-intent", self.record, call_policy=self.call_policy)
        run.work.performing.add(self.scope)
        try:
            result = yield from recorded.inside(self.scope, partial(self.function, *self.receiver, **self.arguments))
            raise_if_failed(self.scope, result)
        except Exception as error:
            run.boundary("after-effect", self.record, call_policy=self.call_policy, outcome=error)
            raise
        run.boundary("after-effect", self.record, call_policy=self.call_policy, outcome=result)
        return result

    def _done_under_its_own_key(self) -> Receipt | None:
        """An undo with a business key may have been called since the effect, as an ordinary one, by any job."""
        key = self.call_policy.operation_id
        with suppress(UnknownReceipt):
            found = key and self.run.ledger.get(self._given_to(key)() if callable(key) else key)
            if found and found.status != "not_applied" and found.created_at >= self.effect.created_at:
                if found.status != "applied":
                    raise NotApplied(f"{found.name!r} may have been called already; resolve receipt {found.receipt_id}")
                return found
        return None

    def _reconcile(self) -> Procedure[Any]:
        assert self.call_policy.reconcile
        with self.scope.off_the_record().current():
            return (yield self._given_to(self.call_policy.reconcile))

    def _given_to(self, function: Callable[..., Any]) -> Callable[[], Any]:
        return partial(Arguments(self.function, self.receiver, self.arguments).pass_to, function)

    def _changed_nothing(self, error: BaseException) -> bool:
        """An undo that is not declared an effect is judged by its contact, as an undeclared tool is."""
        at_rest = isinstance(error, Exception) and self.scope not in self.run.work.handed_over
        return at_rest and not may_have_changed_world(self.run.journal, self.record)
