"""Effects whose records no longer hold, since they were undone or their resolution was corrected."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import cast

from crewledger.flows.engine.contact.facts import contact_of
from crewledger.flows.model.errors import Conflict
from crewledger.flows.store.record_body import RecordBody
from crewledger.flows.store.records import PLAIN_CODE, SKIPPED, Record, enclosing
from crewledger.receipts import Ledger, Receipt, UnknownReceipt

CONTAINERS = ("flow", "crew", "task", "agent", "answer", "delegation", "item")
_KEPT_WHEN_REOPENED = ("exact", "opening", "arguments", "context", "accepted_as", "tasks", "definition")


def receipts_of(ledger: Ledger, records: list[Record]) -> dict[Record, Receipt]:
    """The receipt of each effect that the journal takes as done, whichever job made it."""
    found = {}
    for record in records:
        if record.kind == "effect" and record.status != "superseded" and record.ref and record.body.get("happened"):
            with suppress(UnknownReceipt):
                found[record] = ledger.get(record.ref)
    return found


def is_corrected(record: Record, receipt: Receipt) -> bool:
    return record.body.get("resolved_at", receipt.updated_at) != receipt.updated_at


def built_on(records: list[Record], effects: list[Record]) -> list[Record]:
    """The effects, the calls around them, and the code that began after them and so may have used their results.

    Calls inside that code are left out. They replay if they are made again, and are drift if they differ.
    """
    if not effects:
        return []
    around = {key for effect in effects for key in (effect.key, *enclosing(effect.key))}
    first_end = min(effect.ended or effect.began for effect in effects)
    live = [record for record in records if record.status != "superseded"]
    skipped = {r.key for r in live if r.kind in SKIPPED and r.kind not in PLAIN_CODE and r.finished} - around
    return [
        record
        for record in live
        if record.key in around
        or (
            record.kind in (*CONTAINERS, *PLAIN_CODE)
            and record.began > first_end
            and skipped.isdisjoint(enclosing(record.key))
        )
    ]


def reopen(record: Record) -> None:
    """Make replay enter a record again."""
    if record.status != "superseded":
        record.status, record.ended, record.finished_at, record.started_at = "started", None, None, time.time()
        record.body = cast(
            "RecordBody", {name: value for name, value in record.body.items() if name in _KEPT_WHEN_REOPENED}
        )


def after_corrections(ledger: Ledger, records: list[Record]) -> list[Record]:
    """For a resume: reopen what was built on a resolution that has been corrected since, and return those records."""
    resolved = receipts_of(ledger, [record for record in records if "resolved_at" in record.body])
    corrected = [record for record, receipt in resolved.items() if is_corrected(record, receipt)]
    stale = built_on(records, corrected)
    for record in stale:
        touched_world = record.kind == "effect" or (contact_of(record) and not record.body.get("resumable"))
        if record.status == "returned" and record.kind in SKIPPED and record not in corrected and touched_world:
            raise Conflict(
                f"{record.kind} {record.name!r} ended with the old result of {corrected[0].name!r}, and running it "
                "again would repeat what it did outside; fork the job if that may be repeated"
            )
    for record in stale:
        reopen(record)
    return stale
