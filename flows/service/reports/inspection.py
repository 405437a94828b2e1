"""All that is stored about one job, for the person who runs it. Reading it changes nothing."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

from crewledger.flows.model.job import JobState
from crewledger.flows.model.phases import OWNED
from crewledger.flows.model.views import Job, ReceiptView, receipt_view
from crewledger.flows.service.reports.notes import note_rows
from crewledger.flows.service.reports.timeline import TimelineEntry, flow_state, timeline
from crewledger.flows.store.records import Record
from crewledger.flows.store.stores import Stores
from crewledger.receipts import Receipt


class Inspection(Job):
    """A job with its history. Unlike the job alone, this holds arguments and exception text."""

    #: Whether the process that was running the job has died, and nothing has taken the job over yet.
    interrupted: bool
    #: The state of the user's Flow after its last recorded step. None for a crew.
    state: Any
    timeline: list[TimelineEntry]
    receipts: list[ReceiptView]


def inspect_job(stores: Stores, job: JobState) -> Inspection:
    records = stores.records(job)
    receipts: dict[str, Receipt] = {receipt.receipt_id: receipt for receipt in stores.ledger.of_job(job.id)}
    # A fork, or a job that shares a business key, rests on receipts that another job made.
    for receipt_id in (*(record.body.get("receipt_id") for record in records), *job.stopped_by):
        if receipt_id and receipt_id not in receipts:
            receipts[receipt_id] = stores.ledger.get(receipt_id)
    return Inspection(
        **dict(job.view()),
        interrupted=job.phase in OWNED and not stores.database.owners.alive(job.owner),
        state=flow_state(records),
        timeline=timeline(
            [*records, *_known_only_to_the_ledger(job, records, receipts.values()), *note_rows(stores, job)]
        ),
        receipts=[receipt_view(receipt) for receipt in receipts.values()],
    )


def _known_only_to_the_ledger(job: JobState, records: list[Record], receipts: Iterable[Receipt]) -> Iterator[Record]:
    """The receipt is written first, so a crash can leave an effect that the journal has not heard of."""
    keys, last = {record.key for record in records}, max((record.began for record in records), default=0)
    for tick, receipt in enumerate(receipts, last + 1):
        if receipt.state_id == job.id and receipt.call_key and receipt.call_key not in keys:
            record = Record(tick, receipt.call_key, "effect", receipt.name, job.attempt, receipt.created_at)
            record.ref = receipt.operation_id
            record.body = {"arguments": json.loads(receipt.payload_json), "receipt_id": receipt.receipt_id}
            yield record
