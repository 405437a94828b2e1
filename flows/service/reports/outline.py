"""A job's timeline as light rows, of which a reader is sent only those that it does not have.

Rows are in the order in which they began, cut into pages. The cursor lists a digest of each page that the reader
holds. So whatever changes a row, be it a replay, a retry or a resolution, its page is sent again and no other is.
"""

from __future__ import annotations

import hashlib
from datetime import datetime
from itertools import zip_longest

from pydantic import BaseModel

from crewledger.flows.engine.journal.undo_records import is_undo
from crewledger.flows.model.job import JobState
from crewledger.flows.model.views import moment
from crewledger.flows.service.reports.notes import note_rows
from crewledger.flows.service.reports.timeline import TimelineEntry, is_hidden, kind_of, timeline, was_replayed
from crewledger.flows.store import journal_outline
from crewledger.flows.store.records import Record, enclosing
from crewledger.flows.store.stores import Stores
from crewledger.receipts.receipt import Status as ReceiptStatus

_SMALLEST_PAGE = 100
#: Pages grow so that there are no more than this, which keeps the cursor short enough for a URL.
_MOST_PAGES = 256
_ROWS_AT_A_TIME = 5000


class OutlineRow(BaseModel):
    #: As in the timeline. It is negative for an effect that a crash kept from the journal.
    id: int
    #: The id of the row that encloses this one.
    parent: int | None
    kind: str
    name: str
    status: str
    attempt: int
    started_at: datetime
    seconds: float | None
    replayed: bool
    recovered: bool
    tokens: int
    error_type: str | None
    receipt_id: str | None
    #: What the ledger says of an effect of this job's own.
    outcome: ReceiptStatus | None


class OutlinePage(BaseModel):
    #: The position of its first row among all the rows.
    start: int
    rows: list[OutlineRow]


class Outline(BaseModel):
    total: int
    #: Those that differ from what the cursor stands for.
    pages: list[OutlinePage]
    next_cursor: str
    #: Whether further pages differ, which the next request gets.
    more: bool
    #: The id of the row that holds the exception on which the last attempt ended.
    cause: int | None


def outline(stores: Stores, job: JobState, cursor: str = "") -> Outline:
    records = journal_outline.records_without_bodies(stores.database, job.id)
    receipts = _add_receipts(stores, job, records)
    skipped = {record.key for record in records if record.replays}
    shown = [record for record in records if not is_hidden(record)] + note_rows(stores, job)
    # Of several tries at one call, the last holds the calls inside it.
    ids = {record.key: record.began for record in shown}

    def facts(record: Record) -> dict[str, object]:
        receipt_id, outcome = receipts.get(record.ref or "", (None, None))
        return {
            "id": record.began,
            "parent": next((ids[key] for key in enclosing(record.key) if key in ids), None),
            "kind": "undo" if "undoes" in record.body else record.kind,
            "name": record.name,
            "status": record.status,
            "attempt": record.attempt,
            "seconds": record.finished_at and record.finished_at - record.started_at,
            "replayed": was_replayed(record, skipped),
            "receipt_id": receipt_id,
            "outcome": outcome,
        }

    size = _SMALLEST_PAGE
    while len(shown) > size * _MOST_PAGES:
        size *= 2
    pages: list[OutlinePage] = []
    held, more = [], False
    for start, known in zip_longest(range(0, len(shown), size), cursor.split(".")):
        if start is None:
            break
        page = [(record, facts(record)) for record in shown[start : start + size]]
        digest = hashlib.blake2b(repr([row for _, row in page]).encode(), digest_size=6).hexdigest()
        if digest != known and len(pages) * size >= _ROWS_AT_A_TIME:
            digest, more = "", True
        elif digest != known:
            pages.append(OutlinePage(start=start, rows=_rows(stores, job, page)))
        held.append(digest)
    cause = _cause(job, records)
    return Outline(total=len(shown), pages=pages, next_cursor=".".join(held), more=more, cause=cause)


def entry(stores: Stores, job: JobState, row_id: int) -> TimelineEntry | None:
    """One row with its arguments, result and exception."""
    records = journal_outline.records_without_bodies(stores.database, job.id) + note_rows(stores, job)
    if not (record := next((record for record in records if record.began == row_id), None)):
        return None
    record.body = journal_outline.bodies(stores.database, job.id, [row_id]).get(row_id, record.body)
    around = set(enclosing(record.key))
    return next((e for e in timeline([*(r for r in records if r.key in around), record]) if e.id == row_id), None)


def _add_receipts(stores: Stores, job: JobState, records: list[Record]) -> dict[str, tuple[str, str]]:
    """Add a record for each effect that only the ledger knows. Returns receipt ids and outcomes by operation id."""
    keys, found = {record.key for record in records}, {}
    for number, row in enumerate(journal_outline.receipt_heads(stores.ledger.database, job.id), 1):
        # Only the ledger can tell whether a pending effect is still being performed.
        status = stores.ledger.get(row["receipt_id"]).status if row["status"] == "pending" else row["status"]
        found[row["operation_id"]] = row["receipt_id"], status
        if (key := row["call_key"]) and key not in keys:
            records.append(
                Record(-number, key, "effect", row["name"], job.attempt, row["created_at"], ref=row["operation_id"])
            )
    return found


def _rows(stores: Stores, job: JobState, page: list[tuple[Record, dict[str, object]]]) -> list[OutlineRow]:
    bodies = journal_outline.bodies(stores.database, job.id, [record.began for record, _ in page])
    rows = []
    for record, facts in page:
        body = record.body = bodies.get(record.began, {})
        from_body = {
            "started_at": moment(record.started_at),
            "kind": kind_of(record),
            "recovered": body.get("recovered", False),
            "tokens": body.get("usage", {}).get("total_tokens", 0),
            "error_type": body.get("error", {}).get("type"),
            "receipt_id": body.get("receipt_id") or facts["receipt_id"],
        }
        rows.append(OutlineRow.model_validate(facts | from_body))
    return rows


def _cause(job: JobState, records: list[Record]) -> int | None:
    """An attempt that ends on an exception leaves a note of it. Those of earlier attempts explain nothing now."""
    attempt = job.attempt
    if job.compensation:
        # Undoing takes attempts of its own, after the one that failed.
        attempt = max((record.attempt for record in records if not is_undo(record.key)), default=0)
    wanted = ("note", "failure", attempt)
    return next((r.began for r in reversed(records) if (r.kind, r.name, r.attempt) == wanted), None)
