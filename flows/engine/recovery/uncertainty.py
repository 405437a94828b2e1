"""What cannot be known about an interrupted job, read from its journal and its receipts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from crewledger.flows.engine.contact.facts import TOOL_REMEDIES, contact_of, remedy
from crewledger.flows.engine.journal.index import Journal
from crewledger.flows.model.views import JobError, UncertainEffect
from crewledger.flows.store.records import SKIPPED, Record, enclosing
from crewledger.receipts import Receipt


@dataclass(frozen=True)
class Assessment:
    #: Every effect of the job whose outcome is not known.
    effects: list[Receipt]
    #: Those among them that replay would reach and could not settle by itself.
    blocking: list[Receipt]
    #: User code that was interrupted and is not known to be safe to run again.
    code: list[Record]
    #: The journal by key.
    records: Mapping[str, Record]

    def error(self) -> JobError | None:
        """Why the job may not resume by itself, if it may not."""
        if self.blocking:
            return unresolved(self.blocking, self.records)
        if self.code:
            names = ", ".join(dict.fromkeys(_described(record) for record in self.code[:10]))
            message = f"interrupted in {names}; check what that did, then resume the job to run it again"
            if seen := next(filter(contact_of, self.code), None):
                message += f". To spare this stop, {remedy(seen)}"
            return JobError(type="Interrupted", message=message)
        return None

    def reason(self) -> str | None:
        """The same for a job that failed and was not cut short, as a clause."""
        if self.blocking or not self.code:
            return unresolved(self.blocking, self.records).message if self.blocking else None
        names = ", ".join(dict.fromkeys(_described(record) for record in self.code[:10]))
        advice = f". To spare this, {remedy(seen)}" if (seen := next(filter(contact_of, self.code), None)) else ""
        return f"that would repeat {names}; check what that did, then resume the job{advice}"


def assess(records: list[Record], receipts: list[Receipt]) -> Assessment:
    live = {record.key: record for record in records if record.status != "superseded"}

    def replays(key: str) -> bool:
        around = (live[part] for part in (key, *enclosing(key)) if part in live)
        return any(record.status == "returned" and record.kind in SKIPPED for record in around)

    def told(receipt: Receipt) -> bool:
        key = receipt.call_key or ""
        return replays(key) or (key in live and live[key].status == "raised")

    def runs_again(record: Record) -> bool:
        if record.kind == "note":
            # A later attempt has been let past an earlier one's.
            return record.attempt == max(each.attempt for each in records)
        # Replay enters even a finished crew or Flow, and calls its hooks again.
        return (
            record.kind not in SKIPPED
            or record.status == "started"
            or (record.kind != "step" and record.key in retries)
        )

    retries = Journal(records, receipts).retries
    effects = uncertain(receipts)
    return Assessment(
        effects,
        [receipt for receipt in effects if not receipt.recoverable and not told(receipt)],
        [
            record
            for record in live.values()
            if not record.repeatable and runs_again(record) and not replays(record.key)
        ],
        live,
    )


def uncertain(receipts: list[Receipt]) -> list[Receipt]:
    return [receipt for receipt in receipts if receipt.status in ("pending", "uncertain")]


def stayed_in_process(receipt: Receipt, journal: Journal) -> bool:
    """Whether an effect's only try raised before any contact or call, which leaves a person nothing to look for."""
    record = journal.records.get(receipt.call_key or "")
    if receipt.recoverable or not record or record.format == 1 or record.status != "raised":
        return False
    raised_by_itself = (receipt.error or "").startswith(f"{record.body['error']['type']}:")
    return raised_by_itself and not (
        contact_of(record) or record.body.get("cancelled") or journal.children.get(record.key)
    )


def listed(receipts: list[Receipt]) -> list[UncertainEffect]:
    unique = {receipt.receipt_id: receipt for receipt in receipts}.values()
    return [UncertainEffect(receipt_id=r.receipt_id, operation_id=r.operation_id, name=r.name) for r in unique]


def unresolved(receipts: list[Receipt], records: Mapping[str, Record] | None = None) -> JobError:
    names = ", ".join(f"{receipt.name!r} (receipt {receipt.receipt_id})" for receipt in receipts[:10])
    message = f"the effect {names} may or may not have happened; check the outside system, resolve it, then resume"
    for receipt in receipts[:3] if records is not None else ():
        record = (records or {}).get(receipt.call_key or "")
        if record is None or not record.attempt:
            # A call's record is synced at its first contact, and need not be before.
            message += f". The journal holds no contact of {receipt.name!r}; to spare this stop, {TOOL_REMEDIES}"
        elif record.format > 1:
            message += f". {record.name!r} had made {_contact(record)}; to spare this stop, {remedy(record)}"
    return JobError(type="OutcomeUncertain", message=message)


def _contact(record: Record) -> str:
    contact = contact_of(record)
    return f"contact with the outside world ({contact})" if contact else "no contact with the outside world"


def _described(record: Record) -> str:
    place = record.name if record.kind == "note" else f"{record.kind} {record.name!r}"
    if (contact := contact_of(record)) and contact.kind in ("read", "left"):
        return f"{place}, which {contact}"
    if contact_of(record):
        who = "which" if record.kind in (*SKIPPED, "note") else "where a hook or a listener"
        return f"{place}, {who} had made {_contact(record)}"
    if stray := record.body.get("stray"):
        return f"{place} (while a thread outside the run called {stray!r}, which has no receipt)"
    return place
