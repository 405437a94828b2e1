"""An operator's commands on a store: pauses, removing content, backups and the audit trail."""

from __future__ import annotations

from pathlib import Path
from typing import IO

from crewledger.flows.model.errors import Conflict, Forbidden
from crewledger.flows.model.principal import (
    ANY_ROLE,
    OPERATORS,
    Principal,
)
from crewledger.flows.model.request import require_text
from crewledger.flows.service.access.audit_trail import AuditPage, trail
from crewledger.flows.service.access.rules import Offer
from crewledger.flows.service.commands.base import Commands, command
from crewledger.flows.service.maintenance import retention
from crewledger.flows.service.maintenance.backup import write_archive
from crewledger.flows.store.family import running_descendants
from crewledger.flows.store.pauses import Pause


class Operating(Commands):
    @command(ANY_ROLE)
    def pauses(self, who: Principal) -> list[Pause]:
        return [pause for pause in self._jobs.pauses.in_force() if pause.crew_id is None or who.reaches(pause.crew_id)]

    @command(OPERATORS)
    def set_paused(self, who: Principal, crew_id: str | None, *, paused: bool) -> list[Pause]:
        """For one crew, or with None for all. A crew that is no longer offered can still be unpaused."""
        if crew_id is not None:
            (self.offer if paused else Offer()).require_crew(who, require_text(crew_id, "crew_id"))
        elif who.crews is not None:
            raise Forbidden(f"{who.name!r} is limited to some crews; name one of them as crew_id")
        (self._jobs.pauses.pause if paused else self._jobs.pauses.unpause)(crew_id)
        return self.pauses(who)

    @command(OPERATORS)
    def archive(self, who: Principal, action_id: str) -> None:
        self._require_own(who, action_id=action_id)
        if running_descendants(self._jobs.database, action_id):
            raise Conflict(f"children of job {action_id!r} are running; cancel it or let them end before archiving it")
        self._jobs.states.archive(action_id)

    @command(OPERATORS)
    def erase(self, who: Principal, job_id: str) -> retention.Erased:
        self._require_own(who, action_id=job_id)
        return retention.erase(self._jobs, job_id)

    @command(OPERATORS, all_crews=True)
    def prune(self, who: Principal, days: float) -> retention.Pruned:
        return retention.prune_on_request(self._jobs, days)

    @command(OPERATORS, all_crews=True)
    def back_up(self, who: Principal, state_dir: Path) -> IO[bytes]:
        return write_archive(self._jobs, state_dir)

    @command(OPERATORS)
    def audit(
        self, who: Principal, *, action_id: str | None = None, cursor: str | None = None, limit: int = 50
    ) -> AuditPage:
        return trail(self._jobs, action_id=action_id, crews=who.crews, cursor=cursor, limit=limit)
