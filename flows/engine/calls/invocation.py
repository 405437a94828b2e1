"""One call of a tool or a declared function: what is called, with what, and how its record is found."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

from crewledger.flows.engine.arguments import Arguments
from crewledger.flows.engine.call_policy import CallPolicy
from crewledger.flows.engine.calls import recorded
from crewledger.flows.engine.calls.reported_failures import raise_if_failed
from crewledger.flows.engine.matching.identity import Identity
from crewledger.flows.engine.memory.watch import Code, Watch
from crewledger.flows.engine.scopes.control import needs_review
from crewledger.flows.engine.scopes.drift import Change, is_separate
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.store.record_body import RecordBody
from crewledger.flows.store.records import Kind, Record
from crewledger.receipts.support.procedure import Procedure


@dataclass(frozen=True)
class Call:
    name: str
    call_policy: CallPolicy
    arguments: Arguments
    identity: Identity
    body: recorded.Body
    #: The tool object, if this is a tool's call and not a declared function's.
    tool: Any
    code: Code
    site: str | None

    def locate(self, parent: Scope, kind: Kind) -> Procedure[tuple[str, Record | None]]:
        def stem(payload_hash: str) -> str:
            return f"{recorded.slug(self.name)}.{hashlib.sha256((self.name + payload_hash).encode()).hexdigest()[:20]}"

        identity = self.identity
        key, record = yield from parent.locate(
            kind,
            stem(identity.payload_hash),
            self.name,
            match=identity.match,
            stem_in_format_1=lambda: stem(identity.hash_in_format_1()),
            compare=lambda unreached: self._compare(parent, stem(identity.payload_hash), unreached),
        )
        differing = record and identity.differs_in_context(record)
        if differing and (waiver := f"context {self.name}") not in parent.run.job.waived:
            message = (
                f"{parent.place()} called {self.name!r} as recorded, but with another {differing}; if it is the same "
                "call, resume the job, or else fork from before it"
            )
            parent.abort(needs_review("ReplayDrift", message, waiver=waiver))
        return key, record

    def _compare(self, parent: Scope, stem: str, unreached: list[Record]) -> Change | None:
        named = (each for each in unreached if each.name == self.name and each.body.get("happened"))
        records = [each for each in named if not is_separate(parent.run, each, stem)]
        same = next((each for each in records if self.site and each.body.get("site") == self.site), None)
        record = same or next(iter(records), None)
        return Change(self.identity.difference(record), record, is_guess=not same) if record else None

    def scope(self, parent: Scope, record: Record) -> Scope:
        return self._enter(Scope(parent.run, parent, record))

    def again(self, watch: Watch) -> Procedure[Any]:
        self._enter(watch.scope)
        result = yield from recorded.watched(watch, self.body)
        if watch.scope.kind == "effect":
            raise_if_failed(watch.scope, result)
        return result

    def _enter(self, scope: Scope) -> Scope:
        scope.call_policy = self.call_policy.declared or self.call_policy
        scope.subject, scope.entered = self.tool, self.tool is None
        return scope


def announce(scope: Scope, record: Record, *, new: bool) -> None:
    if new:
        scope.run.recorder.emit("tool_started", {"name": record.name, "task_id": scope.task.get("task_id")})


def report_end(scope: Scope, record: Record, outcome: Any) -> RecordBody:
    failed = isinstance(outcome, Exception) or "error" in record.body
    data = {"name": record.name, "task_id": scope.task.get("task_id")}
    scope.run.recorder.emit("tool_failed" if failed else "tool_completed", data)
    return {}
