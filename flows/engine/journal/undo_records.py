"""The records of a job's undos. They share its journal, for the timeline, and replay never reads them."""

from __future__ import annotations

from crewledger.flows.engine.journal.index import Journal
from crewledger.flows.model.job import JobState
from crewledger.flows.store.records import Record
from crewledger.receipts import Receipt, codec

_PREFIX = "undo:"


def key_of_undo(effect: Receipt, performer: int) -> str:
    """Made from the effect's place, so that a sweep knows it again in another run. The job's children count from 1."""
    return f"{_PREFIX}{codec.digest(effect.call_key)[:24]}#{performer}"


def is_undo(key: str | None) -> bool:
    """Whether this is the key of an undo, or of a call inside one."""
    return bool(key and key.startswith(_PREFIX))


def journal_for(job: JobState, records: list[Record], receipts: list[Receipt]) -> Journal:
    """What an attempt replays. One that undoes the job replays nothing, and only numbers its records after the rest."""
    if job.compensation:
        clock = Journal(records, []).clock
        if job.phase == "compensating":
            records, receipts = [], []
        journal = Journal([r for r in records if not is_undo(r.key)], [r for r in receipts if not is_undo(r.call_key)])
        journal.clock = max(journal.clock, clock)
        return journal
    return Journal(records, receipts)
