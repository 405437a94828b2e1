"""Looking after the store: pauses, erasing, pruning and backups."""

from __future__ import annotations

import os
from abc import abstractmethod

from pydantic import BaseModel

from crewledger.flows.api.base import Base
from crewledger.flows.api.endpoint import get, post
from crewledger.flows.model.errors import InvalidRequest
from crewledger.flows.model.principal import Principal
from crewledger.flows.model.request import trimmed_id
from crewledger.flows.runner.async_methods import async_method
from crewledger.flows.service.job_service import JobService
from crewledger.flows.service.maintenance.backup import Backup
from crewledger.flows.service.maintenance.retention import Erased, Pruned
from crewledger.flows.store.pauses import Pause


class PauseList(BaseModel):
    pauses: list[Pause]


class Operating(Base):
    def pauses(self) -> list[Pause]:
        """The pauses in force."""
        return self._ask(PauseList, lambda service, who: PauseList(pauses=service.pauses(who)), get("pauses")).pauses

    def pause(self, crew_id: str | None = None) -> list[Pause]:
        """Hold the queue of one crew or of all, in every process. `start` then returns its job still queued."""
        if crew_id is not None:
            self._require_crew(trimmed_id(crew_id, "crew_id"), wait=False)
        return self._set_paused(crew_id, paused=True)

    def unpause(self, crew_id: str | None = None) -> list[Pause]:
        """Lift one crew's own pause, or every pause."""
        return self._set_paused(crew_id, paused=False)

    def erase(self, job_id: str) -> Erased:
        """Remove the content of a finished job, and of its forks, for good. Ids and hashes stay."""
        action_id = self._action_id(job_id)
        return self._ask(
            Erased, lambda service, who: service.erase(who, action_id), post("jobs", action_id, "erase", body={})
        )

    def prune(self, days: float | None = None) -> Pruned:
        """Take the content out of the jobs that ended more than `days` ago. A server has a period of its own."""

        def local(service: JobService, who: Principal) -> Pruned:
            if isinstance(days, bool) or not isinstance(days, int | float) or not 0 <= days < 1e6:
                raise InvalidRequest("days must be a number that is at least 0")
            return service.prune(who, days)

        return self._ask(Pruned, local, post("prune", body={"retention_days": days}))

    @abstractmethod
    def back_up(self, destination: str | os.PathLike[str]) -> Backup:
        """Copy the state into a new folder, which is itself a state directory."""

    async def back_up_async(self, destination: str | os.PathLike[str]) -> Backup:
        return await async_method(self.back_up)(destination)

    pauses_async = async_method(pauses)
    pause_async = async_method(pause)
    unpause_async = async_method(unpause)
    erase_async = async_method(erase)
    prune_async = async_method(prune)

    def _set_paused(self, crew_id: str | None, *, paused: bool) -> list[Pause]:
        crew_id = None if crew_id is None else trimmed_id(crew_id, "crew_id")
        return self._ask(
            PauseList,
            lambda service, who: PauseList(pauses=service.set_paused(who, crew_id, paused=paused)),
            post("pause" if paused else "unpause", body={"crew_id": crew_id}),
        ).pauses
