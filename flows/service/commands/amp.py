"""What CrewAI AMP's API needs beyond the other commands."""

from __future__ import annotations

from crewledger.flows.model.amp import FIELD_NAMES, HookType
from crewledger.flows.model.errors import InvalidRequest
from crewledger.flows.model.job import JobState
from crewledger.flows.model.principal import ANY_ROLE, CALLERS_AND_OPERATORS, Principal
from crewledger.flows.service.commands.base import Commands, command
from crewledger.flows.store import amp_hooks
from crewledger.flows.store.task_results import TaskResult, read_tasks


class Amp(Commands):
    @command(ANY_ROLE)
    def tasks(self, who: Principal, job: JobState) -> list[TaskResult]:
        """The tasks that the job has begun."""
        self._require_own(who, action_id=job.action_id)
        return read_tasks(self._jobs.database, job.id)

    @command(CALLERS_AND_OPERATORS)
    def change_amp_hooks(self, who: Principal, action_id: str, urls: dict[HookType, str]) -> None:
        """Send the job's further webhooks of these kinds to these addresses."""
        job = self._runnable(who, action_id)
        for kind, url in urls.items():
            self.offer.require_receiver(url, FIELD_NAMES[kind])
        if not job.has_amp_hooks:
            raise InvalidRequest(f"job {action_id!r} was not started by a kickoff, so it takes none of its webhooks")
        amp_hooks.change_urls(self._jobs.database, job, urls, who.name)
