"""What CrewAI AMP's API needs beyond the other commands."""

from __future__ import annotations

from crewledger.flows.model.amp import FIELD_NAMES, HookType
from crewledger.flows.model.errors import Conflict, InvalidRequest
from crewledger.flows.model.job import JobState
from crewledger.flows.model.principal import ANY_ROLE, CALLERS_AND_OPERATORS, Principal
from crewledger.flows.service.commands.base import Commands, command
from crewledger.flows.service.feedback import give_feedback
from crewledger.flows.store import amp_hooks, waits
from crewledger.flows.store.task_results import TaskResult, read_tasks
from crewledger.receipts.db.database import Transaction


class Amp(Commands):
    @command(ANY_ROLE)
    def tasks(self, who: Principal, job: JobState) -> list[TaskResult]:
        """The tasks that the job has begun."""
        self._require_own(who, action_id=job.action_id)
        return read_tasks(self._jobs.database, job.id)

    @command(CALLERS_AND_OPERATORS)
    def resume_kickoff(
        self, who: Principal, action_id: str, request_id: str, feedback: str, comment: str, urls: dict[HookType, str]
    ) -> JobState:
        """Answer a question. The comment, which the job never sees, and new webhook addresses are stored with that."""
        job, is_stored = self._runnable(who, action_id), False
        for kind, url in urls.items():
            self.offer.require_receiver(url, FIELD_NAMES[kind])
        if urls and not job.has_amp_hooks:
            raise InvalidRequest(f"job {action_id!r} was not started by a kickoff, so it takes none of its webhooks")

        def store(transaction: Transaction) -> None:
            nonlocal is_stored
            amp_hooks.change_urls(transaction, job, urls, who.name)
            if comment.strip():
                waits.save_comment(transaction, job.id, request_id, comment)
            is_stored = True

        answered = give_feedback(self._jobs, action_id, request_id, feedback, store)
        if not is_stored:
            raise Conflict(f"request {request_id!r} has already been answered")
        return answered
