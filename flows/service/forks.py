"""The part of a journal that a fork starts from."""

from __future__ import annotations

import time
from math import inf
from typing import Any

from pydantic import BaseModel

from crewledger.flows.engine.contact.facts import contact_of
from crewledger.flows.engine.journal.undo_records import is_undo
from crewledger.flows.model import gateway_json
from crewledger.flows.model.children import MAP_PREFIX
from crewledger.flows.model.errors import Conflict, InvalidRequest
from crewledger.flows.model.job import JobState
from crewledger.flows.service import compensation, redo
from crewledger.flows.store import family
from crewledger.flows.store.records import PLAIN_CODE, Record, enclosing
from crewledger.flows.store.stores import Stores
from crewledger.receipts import Receipt

#: Where a fork goes on from: the name of a step or task, the id of a row of the timeline, or None to keep all.
Start = str | int | None


class Repeat(BaseModel):
    #: The id of its row in the source's timeline.
    row: int
    #: "effect", "wait" for a `map`, or "step" or "callback" for plain code that reached the outside world.
    kind: str
    name: str
    arguments: Any
    receipt_id: str | None
    contact: str | None
    #: Whether the source's effect has been undone, so that doing it again does not double it.
    undone: bool


class ForkPreview(BaseModel):
    #: What the source did to the world and the fork would do again, if it takes the same path.
    repeats: list[Repeat]


def checked_start(from_step: str | None, from_row: int | None) -> Start:
    if from_row is not None and (type(from_row) is not int or from_step is not None):
        raise InvalidRequest("from_row is the id of a row of the timeline, and is given in place of from_step")
    return from_row if from_step is None else from_step


def inherit(stores: Stores, receipts: list[Receipt], start: Start, source: JobState, fork: JobState) -> list[Record]:
    """Return the records that the fork keeps, and count their tokens and cost as its own."""
    records = _journal(stores, receipts, source)
    kept = _kept(records, redo.receipts_of(stores.ledger, records), _undone_maps(stores, source), start)
    now = time.time()
    for record in kept:
        record.attempt = record.replays = 0
        if record.kind in redo.CONTAINERS and record.status in ("started", "raised"):
            # It ends in the fork, and its time must not count the days in between.
            record.started_at = now
            record.finished_at = record.finished_at and now
        fork.spend(record.body.get("usage", {}), record.body.get("cost", 0))
        if record.kind == "flow" and "opening" in record.body:
            state = record.body["opening"]
            fields = state["v"] if "$" in state and isinstance(state["v"], dict) else state
            if fields.get("id") == source.id:
                fields["id"] = fork.id
    return kept


def preview(stores: Stores, source: JobState, start: Start) -> ForkPreview:
    records = _journal(stores, stores.ledger.of_job(source.id), source)
    receipts = redo.receipts_of(stores.ledger, records)
    maps = _undone_maps(stores, source)
    done = {each: _repeat(each, receipts.get(each), maps) for each in records if _would_repeat(each, receipts)}
    kept = set(_kept(records, receipts, maps, start))
    stands = {record for record in kept if record.finished or record.body.get("happened")}
    return ForkPreview(repeats=[repeat for record, repeat in done.items() if record not in stands])


def _would_repeat(record: Record, receipts: dict[Record, Receipt]) -> bool:
    """Whether the work reaches the world again if it is not kept. A business key that stands answers any job."""
    if receipt := receipts.get(record):
        has_business_key = not receipt.operation_id.startswith(f"{receipt.state_id}:")
        return receipt.undone or not has_business_key
    contact = contact_of(record)
    starts_children = record.kind == "wait" and (record.ref or "").startswith(MAP_PREFIX)
    has_unsafe_contact = record.kind in PLAIN_CODE and bool(contact and not contact.safe)
    return record.status != "superseded" and (starts_children or has_unsafe_contact)


def _repeat(record: Record, receipt: Receipt | None, undone_maps: set[str]) -> Repeat:
    contact = contact_of(record)
    return Repeat(
        row=record.began,
        kind=record.kind,
        name=record.name,
        arguments=gateway_json.readable(receipt.payload_json) if receipt else None,
        receipt_id=receipt.receipt_id if receipt else None,
        contact=str(contact) if contact else None,
        undone=receipt.undone if receipt else record.ref in undone_maps,
    )


def _journal(stores: Stores, receipts: list[Receipt], source: JobState) -> list[Record]:
    records = _with_receipts(stores.records(source), receipts)
    return [record for record in records if record.kind != "note" and not is_undo(record.key)]


def _undone_maps(stores: Stores, source: JobState) -> set[str]:
    return family.maps_of(stores.database, source, compensation.undone_children(stores, source))


def _kept(records: list[Record], receipts: dict[Record, Receipt], undone_maps: set[str], start: Start) -> list[Record]:
    """Changes the records in place."""
    kept = records if start is None else _before(records, _cut(records, start))
    receipts = {record: receipts[record] for record in kept if record in receipts and record.body.get("happened")}
    if unsure := [receipt for receipt in receipts.values() if receipt.undo_status in ("pending", "uncertain")]:
        raise Conflict(f"the effect {unsure[0].name!r} may or may not have been undone; settle its undo first")
    undone = [record for record, receipt in receipts.items() if receipt.undone]
    undone += [record for record in kept if record.ref in undone_maps and record.status != "superseded"]
    corrected = [r for r, receipt in receipts.items() if r not in undone and redo.is_corrected(r, receipt)]
    for record in redo.built_on(kept, [*undone, *corrected]):
        redo.reopen(record)
    for record in corrected:
        record.body["happened"] = receipts[record].status == "applied"
    for record in kept:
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


def _cut(records: list[Record], start: str | int) -> Record:
    if isinstance(start, int):
        if not (row := next((record for record in records if record.began == start), None)):
            raise InvalidRequest(f"from_row {start} is no step, task or call in the job's timeline")
        # A call that was tried again has several rows, and is one place.
        return min((record for record in records if record.key == row.key), key=lambda record: record.began)
    steps = [record for record in records if record.kind in ("step", "task")]
    places: dict[str, Record] = {}
    for record in steps:
        if start in (record.name, record.ref):
            places.setdefault(record.key, record)
    if not places:
        known = ", ".join(dict.fromkeys(record.name for record in steps)) or "none"
        raise InvalidRequest(f"from_step {start!r} is no step or task that the job reached; it reached: {known}")
    if len(places) > 1:
        rows = ", ".join(str(record.began) for record in list(places.values())[:20])
        raise InvalidRequest(
            f"from_step {start!r} is ambiguous, since it ran {len(places)} times; give from_row, one of: {rows}"
        )
    return next(iter(places.values()))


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
            redo.reopen(record)
    return kept
