"""A job's state as the JSON in its row: checked before it is written, and read from any format."""

from __future__ import annotations

import json

from pydantic import ValidationError

from crewledger.flows.model.errors import InvalidRequest
from crewledger.flows.model.job import JobState
from crewledger.flows.model.job_fields import SCHEMA_VERSION
from crewledger.flows.model.views import JobError
from crewledger.receipts import IncompatibleStore, StoreError
from crewledger.receipts.db.database import Row, created_at

_LARGE_STATE_CHARACTERS = 16 * 1024


class DamagedState(StoreError):
    """One job's row cannot be read. The rest of the store may be sound."""


def checked_json(job: JobState) -> str:
    """Assigning to a field validates nothing, and a state that does not validate could never be read again."""
    try:
        JobState.model_validate(vars(job), strict=True)
    except ValidationError as error:
        [problem, *_] = error.errors()
        raise InvalidRequest(f"a job's {problem['loc'][0]} cannot be stored: {problem['msg']}") from None
    return job.model_dump_json()


def brief_json(job: JobState, state_json: str) -> str | None:
    """The state without its output, where that is much less to read."""
    large = job.output is not None and len(state_json) > _LARGE_STATE_CHARACTERS
    return job.model_dump_json(exclude={"output"}) if large else None


def parse(row: Row) -> JobState:
    try:
        state = json.loads(row["state_json"])
        if (version := state.get("schema_version")) not in range(1, SCHEMA_VERSION + 1):
            raise IncompatibleStore(
                f"the state {state.get('id')} has schema version {version!r}, and this crewledger reads versions "
                f"up to {SCHEMA_VERSION}; use the release that wrote it"
            )
        if version == 1 and state.get("cancel_reason") is not None:
            # Version 1 stored whatever value it was given.
            state["cancel_reason"] = str(state["cancel_reason"])
        # It is saved again under today's version, which keeps an older release from running the job.
        return JobState.model_validate(state | {"schema_version": SCHEMA_VERSION})
    except (ValueError, AttributeError, RecursionError) as error:
        message = f"the stored state of job {row['action_id']!r} is damaged; restore the store from a backup"
        raise DamagedState(message) from error


def parse_for_listing(row: Row) -> JobState:
    """Without its output. A state that cannot be read is shown from its index entry, so that it spoils no page."""
    try:
        job = parse(row)
    except StoreError as error:
        return JobState(
            **{name: row[name] for name in ("action_id", "crew_id", "status", "phase")},
            id=row["state_id"],
            created_at=created_at(row["state_id"]),
            error=JobError(type="UnreadableState", message=str(error)),
        )
    job.output = None
    return job
