"""What a request for approval is for, told from the job's view and events alone, which every role may read."""

from __future__ import annotations

import json

from pydantic import BaseModel

from crewledger.flows.model.job import JobState
from crewledger.flows.store.stores import Stores

_RECENT_EVENTS = 200
_SAID_CHARACTERS = 600


class Purpose(BaseModel):
    #: The Flow step, and the task with its agent, in which the call was made.
    step: str | None = None
    task: str | None = None
    agent: str | None = None
    #: The end of what a model last said in that task, or in the job if the call is outside any task.
    said: str | None = None


def purpose_of(stores: Stores, job: JobState, approval_id: str) -> Purpose:
    if not (wait := job.wait(approval_id)):
        return Purpose()
    purpose, task_id, call_id, said = Purpose(step=wait.details.get("step")), wait.details.get("task_id"), None, ""
    for event in stores.events(job, max(0, job.event_count - _RECENT_EVENTS), _RECENT_EVENTS):
        if event.name not in ("chunk", "task_started"):
            continue
        data = json.loads(event.data_json)
        if task_id and data.get("task_id") != task_id:
            continue
        if task_id:
            purpose.task, purpose.agent = data.get("task_name"), data.get("agent_role")
        if event.name == "chunk":
            said, call_id = (said if data["call_id"] == call_id else "") + data["content"], data["call_id"]
    purpose.said = ("…" if len(said) > _SAID_CHARACTERS else "") + said[-_SAID_CHARACTERS:] or None
    return purpose
