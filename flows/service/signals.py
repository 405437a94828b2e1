"""Sending a signal to a job, and showing those that it has not read."""

from __future__ import annotations

import json
import uuid
from collections.abc import Sequence
from typing import Any

from crewledger.flows.model import gateway_json
from crewledger.flows.model.errors import Conflict, QueueFull, TooLarge
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.phases import WAITING
from crewledger.flows.model.signals import MAX_SIGNAL_BYTES, MAX_UNREAD_SIGNALS, checked_signal_id, checked_signal_name
from crewledger.flows.service import recovery
from crewledger.flows.store import signals, waits
from crewledger.flows.store.records import Record
from crewledger.flows.store.stores import Stores, audit_entry
from crewledger.receipts import codec
from crewledger.receipts.db.database import Transaction

#: Rows for unread signals are numbered from here, after all those of the journal.
_FIRST_ROW = 10**9


def send(stores: Stores, seen: JobState, name: str, payload: Any, signal_id: str | None) -> JobState:
    """Keep the signal, and give it to a wait for it. One that is sent again changes nothing, even after the end."""
    checked_signal_name(name)
    key = f"sig_{uuid.uuid4().hex}" if signal_id is None else checked_signal_id(signal_id)
    gateway_json.require_json(payload, "payload")
    if (size := gateway_json.size(payload)) > MAX_SIGNAL_BYTES:
        raise TooLarge(f"the signal {name!r} is {size} bytes of JSON, and the limit is {MAX_SIGNAL_BYTES}")
    record, was_waiting = audit_entry("signalled", seen, subject=name), False

    def deliver(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
        nonlocal was_waiting
        was_waiting = job.phase in WAITING
        if earlier := signals.find(transaction, job.id, key):
            if earlier["name"] != name or _canonical(json.loads(earlier["payload_json"])) != _canonical(payload):
                raise Conflict(f"the signal id {key!r} has been used with another name or body; use a new id")
            return None
        if job.status != "running" or job.stopping == "cancel" or job.compensation:
            advice = "; if it is resumed, send the signal again" if job.status == "failed" else ""
            raise Conflict(f"job {job.action_id!r} has ended, so the signal {name!r} was not kept{advice}")
        signals.add(transaction, job.id, name, key, gateway_json.dumps(payload))
        record(transaction)
        # A job that is past its timeout is about to be stopped. It reads the signal if it is resumed.
        events = None if job.overdue() else waits.settle_ready(job, transaction)
        if events is None and signals.count_unread(transaction, job.id) > MAX_UNREAD_SIGNALS:
            raise QueueFull(
                f"job {job.action_id!r} has {MAX_UNREAD_SIGNALS} signals that it has not read, so the signal "
                f"{name!r} was not kept; send it again later"
            )
        return events

    job = stores.states.change(seen.action_id, "signal", deliver)
    return recovery.after_wait(stores, job) if was_waiting else job


def unread_rows(stores: Stores, job: JobState) -> list[Record]:
    """For the timeline. A signal that has been read is there already, as the result of its wait."""
    return [
        Record(
            began=_FIRST_ROW + row["sequence"],
            key=f"signal#{row['sequence']}",
            kind="note",
            name=f"unread signal {row['name']}",
            attempt=max(job.attempt, 1),
            started_at=row["received_at"],
            status="returned",
            ref=row["signal_id"],
            body={"result": codec.encode(json.loads(row["payload_json"]))},
        )
        for row in signals.unread(stores.database, job.id)
    ]


def _canonical(payload: Any) -> str:
    return json.dumps(payload, sort_keys=True)
