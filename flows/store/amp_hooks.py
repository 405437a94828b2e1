"""The webhooks of CrewAI AMP's API: where a job's are to go, and which of its events make one."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any

from crewledger.flows.model import gateway_json
from crewledger.flows.model.amp import AmpHooks, HookType
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.phases import WAITING
from crewledger.flows.store import deliveries
from crewledger.receipts import audit
from crewledger.receipts.db.database import Database, Row, Transaction

_READ = "SELECT hooks_json FROM amp_hooks WHERE state_id = ?"


def save_hooks(transaction: Transaction, state_id: str, hooks: AmpHooks) -> None:
    transaction.execute(
        "INSERT INTO amp_hooks VALUES (?, ?) ON CONFLICT (state_id) DO UPDATE SET hooks_json = excluded.hooks_json",
        (state_id, hooks.model_dump_json()),
    )


def read_hooks(database: Database, state_id: str) -> AmpHooks | None:
    return _parse(database.read(_READ, [state_id]))


def change_urls(transaction: Transaction, job: JobState, urls: dict[HookType, str], actor: str) -> None:
    hooks = _parse(transaction.execute(_READ, [job.id]).fetchall())
    if hooks and hooks.urls | urls != hooks.urls:
        save_hooks(transaction, job.id, hooks.model_copy(update={"urls": hooks.urls | urls}))
        audit.record(transaction, actor, "changed_webhooks", action_id=job.action_id, crew_id=job.crew_id)


def note_events(transaction: Transaction, job: JobState, events: Sequence[Event]) -> None:
    """Queue the webhooks that the job's new events call for, in the transaction that stores those."""
    wanted = list(_webhooks(job, events))
    if wanted and (hooks := _parse(transaction.execute(_READ, [job.id]).fetchall())):
        ids, now = (job.id, job.action_id, job.crew_id), time.time()
        deliveries.enqueue(
            transaction,
            (
                (deliveries.new_delivery(*ids, kind, now, url, key), gateway_json.dumps(data))
                for kind, key, data in wanted
                if (url := hooks.urls.get(kind))
            ),
        )


def forget_content(transaction: Transaction, state_id: str) -> None:
    transaction.execute("DELETE FROM amp_hooks WHERE state_id = ?", [state_id])


def _webhooks(job: JobState, events: Sequence[Event]) -> Iterator[tuple[HookType, str, dict[str, Any]]]:
    for number, event in enumerate(events, job.event_count - len(events)):
        if event.name in ("tool_completed", "tool_failed"):
            yield "amp.step", str(number), {"tool": event.data["name"]}
        elif event.name == "task_completed":
            # An agent's last step is its answer.
            yield "amp.step", str(number), {"task_id": event.data["task_id"]}
            yield "amp.task", str(number), {"task_id": event.data["task_id"]}
        elif event.name == "completed":
            yield "amp.crew", str(number), {}
        elif event.name in WAITING:
            # A question that is announced again, beside another, keeps its id.
            yield from (
                ("amp.human_input", wait.key, wait.view()) for wait in job.waiting_for if wait.kind == "feedback"
            )


def _parse(rows: list[Row]) -> AmpHooks | None:
    return AmpHooks.model_validate_json(rows[0]["hooks_json"]) if rows else None
