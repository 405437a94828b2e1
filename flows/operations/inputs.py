"""The input of each operation, as the gateway contract defines it. Nothing here imports CrewAI."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, RootModel


def _text(limit: int) -> AfterValidator:
    def check(value: str) -> str:
        if not value.strip() or len(value.encode()) > limit or any(char < " " for char in value):
            raise ValueError(f"must be 1 to {limit} bytes of text without control characters")
        return value

    return AfterValidator(check)


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class RunInput(RootModel[dict[str, Any]]):
    pass


class BatchInput(_Closed):
    inputs: list[dict[str, Any]] = Field(min_length=1, max_length=100)


class ReplayInput(_Closed):
    task_id: Annotated[str, _text(256)]
    inputs: dict[str, Any] | None = None


class TrainInput(_Closed):
    n_iterations: int = Field(ge=1, le=100)
    artifact_name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$")
    inputs: dict[str, Any] | None = None


class EvaluationInput(_Closed):
    n_iterations: int = Field(ge=1, le=100)
    eval_llm: Annotated[str, _text(256)]
    inputs: dict[str, Any] | None = None


class KnowledgeInput(_Closed):
    query: list[Annotated[str, _text(4096)]] = Field(min_length=1, max_length=100)
    results_limit: int = Field(3, ge=1, le=100)
    score_threshold: float = Field(0.35, ge=0, le=1)


class ResetInput(_Closed):
    command_type: Literal["memory", "knowledge", "agent_knowledge", "kickoff_outputs", "all"]


INPUTS: dict[str, type[BaseModel]] = {
    "run": RunInput,
    "batch_run": BatchInput,
    "replay": ReplayInput,
    "train": TrainInput,
    "test": EvaluationInput,
    "knowledge_query": KnowledgeInput,
    "memory_reset": ResetInput,
}
#: These have routes of their own, and start no job.
CONTROL_OPERATIONS = ("status", "events", "cancel")
