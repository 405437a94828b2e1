"""The bodies of CrewAI AMP's API. Its names are kept as they are."""

from __future__ import annotations

import base64
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from crewledger.flows.model.amp import FIELD_NAMES, AmpHooks, HookType
from crewledger.server.http.messages import Body

_Secret = Annotated[str, Field(max_length=8192)]


class BearerToken(Body):
    strategy: Literal["bearer"]
    token: Annotated[_Secret, Field(pattern=r"^[!-~]+$")]

    def header(self) -> str:
        return f"Bearer {self.token}"


class BasicAuthentication(Body):
    strategy: Literal["basic"]
    username: Annotated[_Secret, Field(pattern=r"^[^:]*$")]
    password: _Secret

    def header(self) -> str:
        return "Basic " + base64.b64encode(f"{self.username}:{self.password}".encode()).decode()


class HumanInputWebhook(Body):
    url: str
    authentication: BearerToken | BasicAuthentication | None = None


class WithWebhooks(Body):
    taskWebhookUrl: str | None = None
    stepWebhookUrl: str | None = None
    crewWebhookUrl: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_unused_options(cls, given: Any) -> Any:
        """Programs send the options that they do not use, empty. One that we lack is refused only if it is set."""
        if not isinstance(given, dict):
            return given
        required = {name for name, field in cls.model_fields.items() if field.is_required()}
        return {name: value for name, value in given.items() if value or name in required}

    def urls(self) -> dict[HookType, str]:
        return {kind: url for kind, name in FIELD_NAMES.items() if (url := getattr(self, name, None))}


class KickoffBody(WithWebhooks):
    inputs: dict[str, Any]
    meta: dict[str, Any] | None = None
    humanInputWebhook: HumanInputWebhook | None = None

    def hooks(self) -> AmpHooks:
        hooks = AmpHooks(urls=self.urls(), meta=self.meta or {})
        if human := self.humanInputWebhook:
            hooks.urls["amp.human_input"] = human.url
            hooks.authorization = human.authentication.header() if human.authentication else None
        return hooks


class AmpResumeBody(WithWebhooks):
    execution_id: str
    task_id: str
    human_feedback: str
    is_approve: bool


class KickedOff(BaseModel):
    kickoff_id: str


class Resumed(BaseModel):
    status: Literal["resumed", "retrying"]
    message: str


class Progress(BaseModel):
    completed_tasks: int
    total_tasks: int


class AmpTask(BaseModel):
    task_id: str
    output: str
    agent: str
    execution_time: float


class AmpResult(BaseModel):
    output: str
    tasks: list[AmpTask]


class KickoffStatus(BaseModel):
    """Each status has only its own fields."""

    status: Literal["running", "completed", "error"]
    #: What CrewAI's own client polls for.
    state: Literal["RUNNING", "SUCCESS", "FAILED"]
    current_task: str | None = None
    progress: Progress | None = None
    #: As in the job view. A question's `task_id` is the one that a resume takes.
    waiting_for: list[dict[str, Any]] | None = None
    result: AmpResult | None = None
    error: str | None = None
    execution_time: float | None = None
