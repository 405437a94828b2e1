"""Resuming and cancelling many jobs: those that match a filter, or those in a list."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StrictBool

from crewledger.flows.model.errors import Conflict, InvalidRequest, Refusal
from crewledger.flows.model.job import JobState
from crewledger.flows.model.job_filter import JobFilter
from crewledger.flows.model.phases import Status
from crewledger.flows.model.principal import CALLERS_AND_OPERATORS, Principal
from crewledger.flows.model.request import MAX_NOTE_LENGTH, checked_note
from crewledger.flows.model.start_options import Label
from crewledger.flows.model.views import Job
from crewledger.flows.service import admission, children
from crewledger.flows.service.commands.base import Commands, command
from crewledger.flows.service.reports import listings
from crewledger.flows.store.state_json import DamagedState

#: How many jobs one command acts on, so that it answers within seconds.
JOBS_AT_A_TIME = 500


class Selection(BaseModel):
    """Either a `filter`, with the `cursor` that the last answer gave, or `job_ids`."""

    model_config = ConfigDict(extra="forbid")

    filter: JobFilter = Field(default_factory=JobFilter)
    job_ids: Annotated[list[Label], Field(max_length=JOBS_AT_A_TIME)] | None = None
    cursor: Label | None = None
    #: Say what would be done, and change nothing.
    dry_run: StrictBool = False


class RefusedJob(BaseModel):
    action_id: str
    reason: str


class BulkReport(BaseModel):
    dry_run: bool
    #: The jobs that were acted on, as they then stood. In a dry run, those that would be.
    done: list[Job] = []
    refused: list[RefusedJob] = []
    #: Send the same command with this as its `cursor`, until there is none.
    next_cursor: str | None = None


class Bulk(Commands):
    @command(CALLERS_AND_OPERATORS)
    def resume_many(self, who: Principal, selection: Selection) -> BulkReport:
        """Only jobs that could go on after a crash are resumed. Any that a person must look at first is refused."""

        def resume(job: JobState) -> JobState:
            self.offer.require_runnable(who, job)
            if job.status in ("running", "completed") and not job.retry_wait:
                raise Conflict(f"job {job.action_id!r} is {job.status}")
            return admission.resume_seen(self._jobs, job, in_bulk=True, dry_run=selection.dry_run)

        return self._each(who, selection, "failed", resume)

    @command(CALLERS_AND_OPERATORS)
    def cancel_many(self, who: Principal, selection: Selection, reason: str | None = None) -> BulkReport:
        """This does not wait for work to stop: a job that is still `cancelling` can begin no new call."""
        checked_note(reason, "reason", MAX_NOTE_LENGTH)

        def cancel(job: JobState) -> JobState:
            if job.status != "running" and not (job.status == "failed" and job.undoable and not job.compensation):
                raise Conflict(f"job {job.action_id!r} has ended already, as {job.status}")
            if selection.dry_run:
                return job
            if (job := self._jobs.request_stop(job.action_id, "cancel", reason)).children:
                children.cancel_descendants(self._jobs, job, who.name)
            return job

        return self._each(who, selection, "running", cancel)

    def _each(
        self, who: Principal, selection: Selection, usual: Status, act: Callable[[JobState], JobState]
    ) -> BulkReport:
        report = BulkReport(dry_run=selection.dry_run)
        job_ids, report.next_cursor = self._select(who, selection, usual)
        seen: set[str] = set()
        for job_id in job_ids:
            try:
                if (job := self.find(who, job_id, to_continue=True)).id not in seen:
                    seen.add(job.id)
                    report.done.append(act(job).view().model_copy(update={"output": None}))
            except (Refusal, DamagedState) as refusal:
                report.refused.append(RefusedJob(action_id=job_id, reason=str(refusal)))
        return report

    def _select(self, who: Principal, selection: Selection, usual: Status) -> tuple[list[str], str | None]:
        """A filter that names no state means the jobs with the `usual` status."""
        wanted = selection.filter
        if bool(wanted.as_query()) == (selection.job_ids is not None):
            raise InvalidRequest("give either a list of job ids or a filter; an empty filter would match every job")
        if selection.job_ids is not None:
            return selection.job_ids, None
        if not (wanted.status or wanted.phase or wanted.failure_class):
            wanted = wanted.model_copy(update={"status": usual})
        read = partial(listings.jobs_page, self._jobs, wanted, crews=who.crews, in_inputs="operator" in who.roles)
        page = read(cursor=selection.cursor, limit=JOBS_AT_A_TIME)
        return [job.action_id for job in page.jobs], page.next_cursor
