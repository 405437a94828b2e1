"""Commands that read jobs, and change nothing."""

from __future__ import annotations

from typing import Any

from crewledger.flows.model.job import JobState
from crewledger.flows.model.phases import Phase, Status
from crewledger.flows.model.principal import (
    ANY_ROLE,
    CALLERS_AND_OPERATORS,
    OPERATORS,
    Principal,
)
from crewledger.flows.model.request import checked_id
from crewledger.flows.model.views import (
    JobsPage,
)
from crewledger.flows.service import listings
from crewledger.flows.service.commands.base import Commands, command
from crewledger.flows.service.inspection import Inspection, inspect_job
from crewledger.flows.service.timeline import TimelineEntry, flow_state, timeline
from crewledger.flows.store import index
from crewledger.flows.store.events import StoredEvent


class Reading(Commands):
    @command(ANY_ROLE)
    def jobs(
        self,
        who: Principal,
        *,
        status: Status | None = None,
        phase: Phase | None = None,
        crew_id: str | None = None,
        version: str | None = None,
        cursor: str | None = None,
        before: str | None = None,
        limit: int = 50,
    ) -> JobsPage:
        """Newest first. `before` names the last job of the previous page by either id, in place of a `cursor`."""
        if before is not None:
            cursor = index.entry(self._jobs.database, checked_id(before, "before"))["state_id"]
        return listings.jobs_page(
            self._jobs,
            status=status,
            phase=phase,
            crew_id=crew_id,
            version=version,
            crews=who.crews,
            cursor=cursor,
            limit=limit,
        )

    @command(ANY_ROLE)
    def brief(self, who: Principal, action_id: str) -> JobState:
        """As `get`, without the output, which may be large."""
        self._require_own(who, action_id=action_id)
        return self._jobs.states.brief(action_id)

    @command(ANY_ROLE)
    def events(self, who: Principal, job: JobState, cursor: int, limit: int) -> list[StoredEvent]:
        self._require_own(who, action_id=job.action_id)
        return self._jobs.events(job, cursor, limit)

    @command(OPERATORS)
    def inspect(self, who: Principal, job: JobState) -> Inspection:
        self._require_own(who, action_id=job.action_id)
        return inspect_job(self._jobs, job)

    @command(OPERATORS)
    def timeline(self, who: Principal, action_id: str) -> list[TimelineEntry]:
        return timeline(self._jobs.records(self.get(who, action_id)))

    @command(CALLERS_AND_OPERATORS)
    def flow_state(self, who: Principal, state_id: str) -> tuple[JobState, Any]:
        """A job, and the state of the user's Flow in it."""
        self._require_own(who, state_id=state_id)
        job = self._jobs.states.by_state_id(state_id)
        return job, flow_state(self._jobs.records(job))
