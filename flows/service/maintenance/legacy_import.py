"""Taking over from the reference sidecar: its journal becomes finished jobs that answer as they did."""

from __future__ import annotations

import hashlib
import json
import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import portalocker

from crewledger.flows.model import gateway_json
from crewledger.flows.model.errors import Conflict
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.views import JobError
from crewledger.flows.store.directory import LEDGER_FILE, STATE_FILE
from crewledger.flows.store.stores import Stores
from crewledger.receipts import StoreError
from crewledger.receipts.db.database import ordered_id, set_meta_once
from crewledger.receipts.db.files import open_private

log = logging.getLogger("crewledger")

_ENDINGS = ("completed", "failed", "cancelled")
_INTERRUPTED = JobError(
    type="Interrupted",
    message="the reference sidecar stopped while this job ran; check what it did before starting a new action",
)


def import_journal(stores: Stores, path: Path) -> None:
    """Add the ids that the store has never had. The file is left as it is, and the same content is read only once."""
    try:
        if path.name in (STATE_FILE, LEDGER_FILE) or not path.exists():
            return
        with open_private(path.with_name(f"{path.name}.lock")) as lock:
            portalocker.lock(lock, portalocker.LOCK_EX | portalocker.LOCK_NB)
            _import(stores, path, path.read_bytes())
    except portalocker.LockException:
        raise Conflict(f"the reference sidecar is still using {path}; stop it first") from None
    except OSError as error:
        raise StoreError(f"cannot import the journal {path}: {error.strerror}") from error


def _import(stores: Stores, path: Path, content: bytes) -> None:
    mark = f"imported {hashlib.sha256(content).hexdigest()}"
    if mark in stores.database.meta():
        return
    added = 0
    for position, record in enumerate(_records(path, content)):
        action_id = record.get("action_id") if isinstance(record, dict) else None
        if not action_id or not isinstance(action_id, str) or "\0" in action_id:
            log.warning("record %d of %s has no usable action id, and was left out", position, path)
            continue
        job, events = _job(gateway_json.coerce(record))
        # An id that has been archived since stays archived.
        with suppress(Conflict):
            added += stores.states.insert(job, {}, events) is job
    set_meta_once(stores.database, mark, path.name)
    log.info("imported %d jobs from %s", added, path)


def _records(path: Path, content: bytes) -> list[Any]:
    try:
        records = json.loads(content) if content.strip() else []
    except (ValueError, RecursionError):
        records = None
    if not isinstance(records, list):
        raise StoreError(
            f"the journal {path} is not a JSON array, and without it old actions could run again; "
            "restore it, or move it away to start without it"
        )
    return records


def _job(record: dict[str, Any]) -> tuple[JobState, list[Event]]:
    job = JobState(
        id=ordered_id(),
        action_id=record["action_id"],
        crew_id=str(record.get("crew_id") or "").replace("\0", ""),
        operation=str(record.get("operation") or "run"),
        request_hash=str(record.get("input_hash") or ""),
        created_at=time.time(),
        phase="cancelling" if record.get("status") == "cancelled" else "executing",
        replayable=False,
    )
    events = [
        Event(" ".join(str(event.get("event") or "unknown").replace("\0", "").split()), event.get("data", {}))
        for event in _listed(record, "events")
    ]
    for output in (record.get("output"), *(event.data for event in events)):
        _drop_prompts(output)
    status = record.get("status")
    last = events[-1].data if events and events[-1].name == status else None
    ending = _end(job, status, record.get("output"), last if isinstance(last, dict) else {})
    already_ended = status in _ENDINGS and any(event.name in _ENDINGS for event in events)
    return job, events if already_ended else [*events, ending]


def _drop_prompts(output: Any) -> None:
    """Of a crew's output or a batch's. A field called `messages` in the crew's own answer stays."""
    for result in (output, *_listed(output, "results")):
        for task in _listed(result, "tasks_output"):
            task.pop("messages", None)


def _listed(holder: Any, name: str) -> list[dict[str, Any]]:
    items = holder.get(name) if isinstance(holder, dict) else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _end(job: JobState, status: Any, output: Any, last: dict[str, Any]) -> Event:
    if status == "completed":
        event = job.complete(output if isinstance(output, dict) else {})
        job.output = output if isinstance(output, dict) else None
        return event
    if status == "cancelled":
        # The reference answered a cancel before the work had stopped.
        return job.cancel(uncertain=True)
    if status == "failed":
        message = str(last.get("message") or "the job failed in the reference sidecar")
        error = JobError(type=str(last.get("error_type") or "Interrupted"), message=message)
        return job.fail(error, uncertain=last.get("uncertain_outcome") is not False)
    return job.fail(_INTERRUPTED, "needs_review", uncertain=True)
