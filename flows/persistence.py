"""Where `@persist` saves the action Flow: the tables of CrewAI's own class, through the attempt's fenced writer."""

from __future__ import annotations

from typing import Any

from crewai.flow.persistence.sqlite import SQLiteFlowPersistence
from pydantic import BaseModel, PrivateAttr
from typing_extensions import Self

from crewledger.flows.engine.attempt import Attempt
from crewledger.flows.model.job import JobState


class JobPersistence(SQLiteFlowPersistence):
    db_path: str = ""
    _attempt: Attempt = PrivateAttr()

    @classmethod
    def of(cls, attempt: Attempt) -> Self:
        persistence = cls(db_path=attempt.stores.database.name)
        persistence._attempt = attempt
        return persistence

    def init_db(self) -> None:
        """The job store has made the tables."""

    def save_state(self, flow_uuid: str, method_name: str, state_data: dict[str, Any] | BaseModel) -> None:
        self._attempt.save(JobState.model_validate(state_data), method_name)

    def load_state(self, flow_uuid: str) -> dict[str, Any] | None:
        return self._attempt.stores.states.by_state_id(flow_uuid).model_dump(mode="json")
