"""The part of a journal that a fork starts from."""

from __future__ import annotations

from math import inf
from typing import cast

from crewledger.flows.model.errors import InvalidRequest
from crewledger.flows.model.job import JobState
from crewledger.flows.store.record_body import RecordBody
from crewledger.flows.store.records import Record, enclosing
from crewledger.receipts import Receipt


def inherit(
    records: list[Record], receipts: list[Receipt], from_step: str | None, source: JobState, fork: JobState
) -> list[Record]:
    """Return the records that the fork keeps, and count their tokens and cost as its own."""
    kept = _with_receipts([record for record in records if record.kind != "note"], receipts)
    if from_step is not None:
        kept = _before(kept, _named(kept, from_step))
    for record in kept:
        record.attempt = record.replays = 0
        fork.spend(record.body.get("usage", {}), record.body.get("cost", 0))
        if record.kind == "flow" and "opening" in record.body:
            state = record.body["opening"]
            fields = state["v"] if "$" in state and isinstance(state["v"], dict) else state
            if fields.get("id") == source.id:
                fields["id"] = fork.id
        if record.kind == "effect" and not record.body.get("happened"):
            # The source keeps this operation id, in case it is resumed.
            record.ref = None
    return kept


def _with_receipts(records: list[Record], receipts: list[Receipt]) -> list[Record]:
    """Give the journal the effects that only the ledger knows of, since the fork has no receipts of its own."""
    live = {record.key: record for record in records if record.status != "superseded"}
    for receipt in receipts:
        if not receipt.call_key or receipt.status != "applied":
            continue
        if not (record := live.get(receipt.call_key)):
            tick = 1 + max((max(record.began, record.ended or 0) for record in records), default=0)
            record = Record(tick, receipt.call_key, "effect", receipt.name, 0, receipt.created_at)
            records.append(record)
        record.learn_from(receipt)
    return records


def _named(records: list[Record], from_step: str) -> Record:
    steps = [record for record in records if record.kind in ("step", "task")]
    # The outermost match, at its first pass.
    matches = [record for record in steps if from_step in (record.name, record.ref)]
    if not matches:
        known = ", ".join(dict.fromkeys(record.name for record in steps)) or "none"
        raise InvalidRequest(f"from_step {from_step!r} is no step or task that the job reached; it reached: {known}")
    return min(matches, key=lambda record: (record.key.count("/"), record.began))


def _before(records: list[Record], cut: Record) -> list[Record]:
    around = set(enclosing(cut.key))
    # It may have had several tries, or none that ended. What follows from it begins after the first end.
    ended = min((record.ended for record in records if record.key == cut.key and record.ended), default=inf)

    def beside(record: Record) -> bool:
        """Whether it ran side by side with the step that is redone, and so is no part of what follows that."""
        return record.scope == cut.scope and record.began < ended

    whole = {
        record.key
        for record in records
        if record.scope in around | {""} and record.key not in around and (record.began < cut.began or beside(record))
    } - {cut.key}
    # Steps that overlapped share one recorded change of state, so if one of them runs again, all do.
    groups = {record.body.get("group") for record in records if record.key in around | {cut.key}} - {None}
    kept = [r for r in records if r.key in around or not whole.isdisjoint((r.key, *enclosing(r.key)))]
    for record in kept:
        if record.key in around or record.body.get("group") in groups:
            _reopen(record)
    return kept


def _reopen(record: Record) -> None:
    if record.status != "superseded":
        record.status, record.ended, record.finished_at = "started", None, None
        kept = ("exact", "opening", "arguments", "accepted_as", "tasks", "definition")
        record.body = cast("RecordBody", {name: value for name, value in record.body.items() if name in kept})
