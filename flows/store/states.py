"""Job states and their index. Every write names, in its statement, the state that it expects to replace."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from datetime import datetime, timezone
from functools import partial
from typing import Any, Literal

from crewledger.flows.model import gateway_json
from crewledger.flows.model.errors import Conflict, UnknownId
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.job_filter import JobFilter
from crewledger.flows.model.principal import current_actor
from crewledger.flows.model.waits import keys_of
from crewledger.flows.store import family_changes, finding, outbox, session_turns, waits
from crewledger.flows.store.counters import Counts, count_change
from crewledger.flows.store.events import append_events
from crewledger.flows.store.state_json import brief_json, checked_json, parse, parse_for_listing
from crewledger.receipts import StoreError, audit
from crewledger.receipts.db.database import Database, Transaction, storable
from crewledger.receipts.support.errors import Fenced

#: Changes a job in place and returns the events that say so, or None to leave it as it is.
Transition = Callable[[JobState, Transaction], Sequence[Event] | None]

_FROM = "FROM jobs JOIN flow_states ON flow_uuid = state_id"
_SELECT = f"SELECT action_id, revision, state_json {_FROM}"
_SELECT_BRIEF = (
    f"SELECT action_id, state_id, crew_id, status, phase, COALESCE(brief_json, state_json) AS state_json {_FROM}"
)
_HAS_CONTENT = "SELECT 1 FROM jobs JOIN inputs USING (state_id) WHERE action_id = ?"
_TOMBSTONE = "SELECT 1 FROM jobs WHERE action_id = ? AND status = 'archived'"


class _Overtaken(Exception):
    """Another writer changed the job between our read and our write."""


class States:
    def __init__(self, database: Database) -> None:
        self.database = database

    def get(self, action_id: str, *, to_continue: bool = False) -> JobState:
        """An archived job is unknown to a reader, and a conflict to someone who wants to go on from it."""
        try:
            return self._one("action_id", action_id, "job")
        except UnknownId:
            if to_continue and _storable(action_id) and self.database.read(_TOMBSTONE, [action_id]):
                raise _archived(action_id) from None
            raise

    def brief(self, action_id: str) -> JobState:
        """A job without its output, which may be many megabytes."""
        job = self._one("action_id", action_id, "job", _SELECT_BRIEF)
        job.output = None
        return job

    def by_state_id(self, state_id: str) -> JobState:
        return self._one("state_id", state_id, "Flow state")

    def crew_of(self, column: Literal["action_id", "state_id"], value: str) -> str | None:
        """The crew of a job, archived or not. None if there is no such job."""
        rows = self.database.read(f"SELECT crew_id FROM jobs WHERE {column} = ?", [value]) if _storable(value) else []
        return str(rows[0]["crew_id"]) if rows else None

    def input(self, job: JobState) -> dict[str, Any]:
        if not (rows := self.database.read("SELECT input_json FROM inputs WHERE state_id = ?", [job.id])):
            raise _gone(job.action_id)
        return dict(json.loads(rows[0]["input_json"]))

    def page(
        self,
        wanted: JobFilter | None = None,
        *,
        crews: tuple[str, ...] | None = None,
        in_inputs: bool = False,
        before: str | None = None,
        limit: int = 50,
    ) -> list[JobState]:
        """Jobs, newest first and without their outputs; `before` is the last state id of the previous page."""
        clause, values = finding.matching(wanted or JobFilter(), crews=crews, before=before, in_inputs=in_inputs)
        rows = self.database.read(f"{_SELECT_BRIEF} {clause} ORDER BY state_id DESC LIMIT ?", [*values, limit])
        return [parse_for_listing(row) for row in rows]

    def in_phase(self, phase: str, crew_ids: Sequence[str], limit: int = 1_000_000) -> list[str]:
        """Action ids, oldest first."""
        rows = self.database.read(
            f"SELECT action_id FROM jobs WHERE phase = ? AND crew_id IN ({_marks(crew_ids)}) ORDER BY state_id LIMIT ?",
            [phase, *crew_ids, limit],
        )
        return [row["action_id"] for row in rows]

    def held(self) -> list[str]:
        return [row["action_id"] for row in self.database.read("SELECT action_id FROM jobs WHERE held IS NOT NULL")]

    def listing_as_uncertain(self, receipt_id: str) -> list[str]:
        """The action ids of the jobs that list this effect as uncertain, or once did."""
        sql = "SELECT action_id FROM doubts JOIN jobs USING (state_id) WHERE receipt_id = ?"
        return [row["action_id"] for row in self.database.read(sql, [receipt_id])]

    def overdue(self, crew_ids: Sequence[str]) -> list[str]:
        rows = self.database.read("SELECT action_id, crew_id FROM jobs WHERE deadline <= ?", [time.time()])
        return [row["action_id"] for row in rows if row["crew_id"] in crew_ids]

    def insert(
        self,
        job: JobState,
        caller_input: dict[str, Any],
        events: Sequence[Event],
        also: Callable[[Transaction], None] | None = None,
    ) -> JobState:
        """Store a new job, or return the one that already has its action id."""
        job.event_count = len(events)
        state_json, input_json = checked_json(job), gateway_json.dumps(caller_input)
        columns = _changing_columns(job) | {
            "action_id": job.action_id,
            "state_id": job.id,
            "crew_id": job.crew_id,
            "created_ms": int(job.created_at * 1000),
            "priority": job.options.priority,
            "caller": job.started_by[-1] if job.started_by else "",
            "concurrency_key": job.options.concurrency_key or "",
            "parent": job.parent,
            "revision": 0,
        }

        def write(transaction: Transaction) -> JobState:
            if not transaction.execute(
                f"INSERT INTO jobs ({', '.join(columns)}) VALUES ({_marks(columns)}) "
                "ON CONFLICT (action_id) DO NOTHING",
                list(columns.values()),
            ).rowcount:
                if row := transaction.execute(f"{_SELECT} WHERE action_id = ?", [job.action_id]).fetchone():
                    return parse(row)
                raise _archived(job.action_id)
            if job.options.session_id:
                session_turns.join_session(transaction, job)
            if job.forked_from:
                note_copy(transaction, job, job.forked_from)
            transaction.execute(
                "INSERT INTO flow_states (flow_uuid, method_name, timestamp, brief_json, state_json) "
                "VALUES (?, 'admit', ?, ?, ?)",
                (job.id, _now(), brief_json(job, state_json), state_json),
            )
            transaction.execute("INSERT INTO inputs (state_id, input_json) VALUES (?, ?)", (job.id, input_json))
            finding.save_tags(transaction, job)
            append_events(transaction, job.id, 0, events)
            waits.save_open(transaction, job)
            outbox.note_transition(transaction, job, events)
            if also:
                also(transaction)
            return job

        return self.database.write(write, lock_key=job.action_id)

    def change(self, action_id: str, step: str, transition: Transition) -> JobState:
        """Apply a transition to the job as it stands, and return the job as it then is."""
        while True:
            try:
                return self.database.write(partial(_change, action_id, step, transition), lock_key=action_id)
            except _Overtaken:
                continue

    def change_each(self, action_ids: Sequence[str], step: str, transition: Transition) -> Iterator[JobState]:
        """`change` for many jobs, with few syncs. One that cannot be read or written is left as it is."""
        changes = {action_id: partial(_change, action_id, step, transition) for action_id in action_ids}
        for outcome in self.database.write_each(changes):
            if isinstance(outcome, JobState):
                yield outcome
            elif not isinstance(outcome, StoreError | UnknownId | _Overtaken):
                raise outcome

    def save_attempt(
        self,
        job: JobState,
        step: str,
        events: Sequence[Event],
        also: Callable[[Transaction], None],
        counts: Counts | None = None,
    ) -> None:
        """Write an attempt's progress, unless the job has been taken from it. `job` already counts the events."""
        state_json = job.model_dump_json()

        def write(transaction: Transaction) -> None:
            if not _save(transaction, job, state_json, step, "fence", job.fence, reindex=job.phase != "executing"):
                raise Fenced(f"job {job.id} has been stopped or taken over")
            append_events(transaction, job.id, job.event_count - len(events), events)
            waits.save_open(transaction, job)
            outbox.note_transition(transaction, job, events)
            family_changes.note_transition(transaction, job, events)
            count_change(transaction, job, step, events, counts)
            also(transaction)
            if waits.may_be_ready(job):
                _change(job.action_id, "settle_wait", waits.settle_ready, transaction)

        self.database.write(write, lock_key=job.action_id)

    def archive(self, action_id: str) -> None:
        """Delete all of a finished job but the tombstone that keeps its id from running again."""
        job, actor = self.get(action_id), current_actor()

        def write(transaction: Transaction) -> None:
            if not transaction.execute(
                "UPDATE jobs SET status = 'archived', phase = 'archived', revision = revision + 1 "
                "WHERE action_id = ? AND status <> 'running'",
                [action_id],
            ).rowcount:
                raise Conflict(f"job {action_id!r} is running; cancel it or let it end before archiving it")
            transaction.execute("DELETE FROM flow_states WHERE flow_uuid = ?", [job.id])
            delete_content(transaction, job.id)
            audit.record(transaction, actor, "archived", action_id=action_id, crew_id=job.crew_id)

        self.database.write(write)

    def _one(self, column: str, value: str, what: str, select: str = _SELECT) -> JobState:
        if _storable(value) and (rows := self.database.read(f"{select} WHERE {column} = ?", [value])):
            return parse(rows[0])
        raise UnknownId(f"no {what} has the id {value[:300]!r}")


def _change(action_id: str, step: str, transition: Transition, transaction: Transaction) -> JobState:
    if not (row := transaction.execute(f"{_SELECT} WHERE action_id = ?", [action_id]).fetchone()):
        raise UnknownId(f"no job has the id {action_id!r}")
    job = parse(row)
    waited_for = keys_of(job.waiting_for)
    if (events := transition(job, transaction)) is not None:
        job.event_count += len(events)
        if not _save(transaction, job, checked_json(job), step, "revision", row["revision"]):
            raise _Overtaken
        append_events(transaction, job.id, job.event_count - len(events), events)
        waits.save_open(transaction, job, waited_for)
        outbox.note_transition(transaction, job, events)
        family_changes.note_transition(transaction, job, events, waited_for)
        count_change(transaction, job, step, events)
        if waits.may_be_ready(job, waited_for):
            return _change(action_id, "settle_wait", waits.settle_ready, transaction)
    return job


def note_copy(transaction: Transaction, job: JobState, source_id: str) -> None:
    """Link a new job to the one whose content it copies, so both are erased together. Refuses an erased source."""
    if not transaction.execute(_HAS_CONTENT, [source_id]).fetchone():
        raise _gone(source_id)
    transaction.execute("UPDATE jobs SET forked_from = ? WHERE action_id = ?", (source_id, job.action_id))


def delete_content(transaction: Transaction, state_id: str) -> None:
    for table in ("inputs", "events", "journal", "doubts", "waits", "maps", "map_items", "signals", "tags"):
        transaction.execute(f"DELETE FROM {table} WHERE state_id = ?", [state_id])
    transaction.execute("UPDATE jobs SET concurrency_key = '', session_id = NULL WHERE state_id = ?", [state_id])
    outbox.forget_content(transaction, state_id)


def _changing_columns(job: JobState) -> dict[str, Any]:
    return {
        "status": job.status,
        "phase": job.phase,
        "deadline": job.deadline,
        "prunable_since": job.finished_at,
        "fence": job.fence,
        "held": job.held,
        "compensating": int(bool(job.compensation)),
        "undo_incomplete": int(job.compensation is not None and job.compensation.status == "incomplete"),
        "ended_ms": None if job.finished_at is None else int(job.finished_at * 1000),
        "failure_class": job.error.failure_class if job.error and job.status == "failed" else None,
        "cost": None if job.has_unknown_cost else job.own_cost,
    }


def _save(
    transaction: Transaction,
    job: JobState,
    state_json: str,
    step: str,
    guard: str,
    expected: int,
    *,
    reindex: bool = True,
) -> bool:
    """Without `reindex` the indexed columns are left out, since merely naming one rewrites that index's page."""
    columns = (_changing_columns(job) if reindex else {}) | {"version": job.version}
    if in_session := reindex and job.options.session_id:
        session_turns.lock_session(transaction, job)
    if not transaction.execute(
        f"UPDATE jobs SET {' = ?, '.join(columns)} = ?, revision = revision + 1 WHERE action_id = ? AND {guard} = ?",
        (*columns.values(), job.action_id, expected),
    ).rowcount:
        return False
    if in_session:
        session_turns.pass_turn(transaction, job)
    transaction.execute(
        "UPDATE flow_states SET method_name = ?, timestamp = ?, brief_json = ?, state_json = ? WHERE flow_uuid = ?",
        (step, _now(), brief_json(job, state_json), state_json, job.id),
    )
    if reindex and job.uncertain_effects:
        rows = [(job.id, effect.receipt_id) for effect in job.uncertain_effects]
        transaction.executemany("INSERT INTO doubts VALUES (?, ?) ON CONFLICT DO NOTHING", rows)
    return True


def _gone(action_id: str) -> Conflict:
    return Conflict(f"the content of job {action_id!r} is gone, so nothing can safely go on from it")


def _archived(action_id: str) -> Conflict:
    return Conflict(f"action {action_id!r} was archived and never runs again; use a new action id")


def _storable(value: str) -> bool:
    return storable(value) == value


def _marks(values: Sized) -> str:
    return ", ".join("?" * len(values))


def _now() -> str:
    return datetime.now(timezone.utc).isoformat()
