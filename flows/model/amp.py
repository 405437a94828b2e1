"""The webhooks that a kickoff through CrewAI AMP's API asks for."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, Field

MAX_META_BYTES = 64 * 1024
HookType = Literal["amp.task", "amp.step", "amp.crew", "amp.human_input"]
#: The field of a request that gives each address.
FIELD_NAMES: dict[HookType, str] = {
    "amp.task": "taskWebhookUrl",
    "amp.step": "stepWebhookUrl",
    "amp.crew": "crewWebhookUrl",
    "amp.human_input": "humanInputWebhook.url",
}


class AmpHooks(BaseModel):
    urls: dict[HookType, str] = Field(default_factory=dict, repr=False)
    #: The `Authorization` header of the human-input webhook.
    authorization: str | None = Field(default=None, repr=False)
    #: The caller's own value, which each webhook carries back.
    meta: dict[str, Any] = Field(default_factory=dict)


def task_id_of(question: dict[str, Any]) -> str:
    """What AMP's API calls the task of an entry of `waiting_for`. A Flow's question belongs to no task."""
    return str(question.get("task_id") or question["request_id"])
