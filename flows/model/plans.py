"""What a dispatcher must know of a registry entry. It is plain data, since a server never imports the registry."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict

from crewledger.flows.model.schedule import Schedule


class ConcurrencyLimits(BaseModel):
    """The methods take the concurrency key of each job of the crew that executes. An empty key is none."""

    model_config = ConfigDict(frozen=True)

    per_crew: int | None = None
    per_key: int | None = None

    def is_full(self, keys: Sequence[str]) -> bool:
        return self.per_crew is not None and len(keys) >= self.per_crew

    def full_keys(self, keys: Sequence[str]) -> set[str]:
        return {key for key, jobs in Counter(keys).items() if key and self.per_key and jobs >= self.per_key}


class CrewPlan(BaseModel):
    model_config = ConfigDict(frozen=True)

    limits: ConcurrencyLimits | None = None
    schedules: tuple[Schedule, ...] = ()
