"""The journal in memory: what is recorded under each scope, and which failures are tried again."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from enum import IntEnum

from crewledger.flows.store.records import PLAIN_CODE, SKIPPED, Record, enclosing
from crewledger.receipts import Receipt

_PROGRESS = (*PLAIN_CODE, "model", "read", "feedback", "wait")


class Match(IntEnum):
    """How well a call fits a record that has its stem."""

    NO = 0
    #: The call may take the record, unless another call comes that fits it better.
    LIKE = 1
    SAME = 2


class Journal:
    def __init__(self, records: list[Record], receipts: list[Receipt]) -> None:
        self.records: dict[str, Record] = {}
        self.children: defaultdict[str, dict[str, Record]] = defaultdict(dict)
        #: The keys of the calls that must not be done twice, and of the calls around those.
        self.consequential: set[str] = set()
        #: Keys of recorded failures that are to be tried again.
        self.retries: set[str] = set()
        self.holds_effects = False
        self.holds_format_1 = any(record.format == 1 for record in records)
        #: When this attempt began, and the ids and dates that CrewAI has made up in it. A prompt may differ in those.
        self.opened_at = time.time()
        self.generated: set[str] = set()
        #: By scope: why its calls might not match their records if it were entered again.
        self.unmatchable: dict[str, str] = {}
        self.clock = max((_last_tick(record) for record in records), default=0)
        for record in records:
            if record.status != "superseded" and record.kind != "note":
                self.add(record)
        for receipt in receipts:
            self._learn(receipt)
        self.retry_last_failures("")

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def add(self, record: Record) -> None:
        self.records[record.key] = self.children[record.scope][record.key] = record
        self.retries.discard(record.key)
        self.holds_effects |= record.kind == "effect"
        self.note_outcome(record)

    def note_outcome(self, record: Record) -> None:
        if record.body.get("happened") or (record.status == "returned" and record.kind in PLAIN_CODE):
            self.consequential.update((record.key, *enclosing(record.key)))

    def replays(self, record: Record) -> bool:
        return record.finished and record.key not in self.retries

    def tokens_within(self, record: Record) -> int:
        own: int = record.body.get("usage", {}).get("total_tokens", 0) if record.kind == "model" else 0
        return own + sum(map(self.tokens_within, list(self.children.get(record.key, {}).values())))

    def retry_last_failures(self, scope: str) -> bool:
        """Mark for a retry the failures that no later call depended on, so that a job can outlast an outage."""
        inside = [record for key, record in self.records.items() if not scope or key.startswith(f"{scope}/")]
        failures = [r for r in inside if r.finished and not succeeded(r) and not self._stays_cancelled(r)]
        if not failures:
            return False
        latest: dict[str, int] = {}
        last_asked: dict[str, int] = {}
        for record in inside:
            if record.kind == "model":
                last_asked[record.scope] = max(last_asked.get(record.scope, 0), record.began)
            if record.body.get("happened") or (succeeded(record) and record.kind in _PROGRESS):
                for key in (*enclosing(record.key), ""):
                    latest[key] = max(latest.get(key, 0), record.began)
        last = {
            failure.key
            for failure in failures
            if all(latest.get(key, 0) < (failure.ended or 0) for key in self._could_build_on(failure))
            # A tool's error stands once a model has been shown it, even if that model call failed.
            and (failure.kind not in ("effect", "read") or last_asked.get(failure.scope, 0) < (failure.ended or 0))
        }
        self.retries |= last
        return bool(last)

    def retry_last_answer(self, scope: str) -> None:
        """A task can fail over what the model said. Replaying that answer would only fail it again."""
        calls = [record for record in self.children[scope].values() if record.kind != "memo"]
        if (last := max(calls, key=lambda record: record.began, default=None)) and last.kind == "model":
            self.retries.add(last.key)

    def _stays_cancelled(self, record: Record) -> bool:
        """A call that was cancelled ends so again, unless the code around it failed or was cancelled with it."""
        if record.kind == "step" or not record.body.get("cancelled"):
            return False
        around = [outer for outer in map(self.records.get, enclosing(record.key)) if outer]
        callers = [outer for outer in around if outer.kind in SKIPPED][:1] or around
        return not any(outer.body.keys() & {"error", "cancelled"} for outer in callers)

    def _could_build_on(self, failure: Record) -> list[str]:
        """The scopes whose later calls may depend on a failure: its own, and those that may have caught it."""
        scopes, absorbed = [failure.scope], False
        for outer in filter(None, map(self.records.get, enclosing(failure.key))):
            if absorbed or (outer.kind in (*PLAIN_CODE, "effect") and "error" not in outer.body):
                scopes.append(outer.key)
            absorbed |= outer.status == "returned"
        return scopes

    def _learn(self, receipt: Receipt) -> None:
        """The ledger is written first, so it may know of an effect that the journal does not."""
        if not receipt.call_key:
            return
        record = self.records.get(receipt.call_key)
        if receipt.status == "not_applied":
            if record and record.body.pop("happened", None):
                self.consequential.discard(record.key)
            return
        record = record or Record(self.tick(), receipt.call_key, "effect", receipt.name, 0, receipt.created_at)
        record.learn_from(receipt)
        self.clock = max(self.clock, _last_tick(record))
        record.body.setdefault("arguments", json.loads(receipt.payload_json or "null"))
        self.add(record)


def succeeded(record: Record) -> bool:
    # CrewAI takes an empty answer for a failed call.
    return record.status == "returned" and not (
        record.kind == "model" and record.body.get("result", True) in ("", None, [])
    )


def _last_tick(record: Record) -> int:
    writes = record.body.get("writes")
    return max(record.began, record.ended or 0, writes.get("tick", 0) if isinstance(writes, dict) else 0)
