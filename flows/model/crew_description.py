"""What a caller can learn of a crew or a Flow before starting it."""

from __future__ import annotations

from pydantic import BaseModel


class CrewInputs(BaseModel):
    #: The placeholders of a crew's tasks and agents, or the fields of a Flow's typed state.
    inputs: list[str]
    #: Those that nothing but the caller can supply.
    required: list[str]


class CrewDescription(CrewInputs):
    #: None for a Flow, which may run any number.
    task_count: int | None
