"""Commands that read jobs, and change nothing."""

from __future__ import annotations

from typing import Any

from typing_extensions import Unpack

from crewledger.flows.model.job import JobState
from crewledger.flows.model.job_filter import JobFilter, JobKeywords
from crewledger.flows.model.principal import (
    ANY_ROLE,
    CALLERS_AND_OPERATORS,
    OPERATORS,
    Principal,
)
from crewledger.flows.model.request import checked_id
from crewledger.flows.model.views import (
    JobInput,
    JobsPage,
)
from crewledger.flows.service.commands.base import Commands, command
from crewledger.flows.service.reports import listings
from crewledger.flows.service.reports.inspection import Inspection, inspect_job
from crewledger.flows.service.reports.notes import note_rows
from crewledger.flows.service.reports.overview import Overview, overview
from crewledger.flows.service.reports.timeline import TimelineEntry, flow_state, timeline
from crewledger.flows.store import index
from crewledger.flows.store.events import StoredEvent


class Reading(Commands):
    @command(ANY_ROLE)
    def jobs(
        self,
        who: Principal,
        *,
        cursor: str | None = None,
        before: str | None = None,
        limit: int = 50,
        **wanted: Unpack[JobKeywords],
    ) -> JobsPage:
        """Newest first. `before` names the last job of the previous page by either id, in place of a `cursor`."""
        if before is not None:
            cursor = index.entry(self._jobs.database, checked_id(before, "before"))["state_id"]
        # Finding a job by its input would tell what the input holds.
        in_inputs = "operator" in who.roles
        return listings.jobs_page(
            self._jobs, JobFilter.of(wanted), crews=who.crews, in_inputs=in_inputs, cursor=cursor, limit=limit
        )

    @command(ANY_ROLE)
    def overview(self, who: Principal, hours: int = 24) -> Overview:
        return overview(self._jobs.database, who.crews, hours)

    @command(OPERATORS)
    def input(self, who: Principal, action_id: str) -> JobInput:
        return JobInput(action_id=action_id, input=self._jobs.states.input(self.brief(who, action_id)))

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
        job = self.get(who, action_id)
        return timeline([*self._jobs.records(job), *note_rows(self._jobs, job)])

    @command(CALLERS_AND_OPERATORS)
    def flow_state(self, who: Principal, state_id: str) -> tuple[JobState, Any]:
        """A job, and the state of the user's Flow in it."""
        self._require_own(who, state_id=state_id)
        job = self._jobs.states.by_state_id(state_id)
        return job, flow_state(self._jobs.records(job))
