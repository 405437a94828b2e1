"""Commands that start a job, go on with it, or stop it."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from math import inf

from crewledger.flows.model.errors import Conflict, InvalidRequest
from crewledger.flows.model.job import JobState
from crewledger.flows.model.operation_inputs import require_valid
from crewledger.flows.model.principal import (
    CALLERS,
    CALLERS_AND_OPERATORS,
    Principal,
    acting_as,
)
from crewledger.flows.model.request import Request, checked_id
from crewledger.flows.model.views import (
    Job,
)
from crewledger.flows.service import children, feedback, forks, recovery
from crewledger.flows.service.access.rules import require_own_states
from crewledger.flows.service.commands.base import Commands, command
from crewledger.receipts.support.procedure import Procedure, blocking

#: How long a cancel waits for undos once the job's own work has stopped. They go on after it has answered.
_UNDO_SECONDS = 2.0


class NotYetStopped(Conflict):
    """A cancel has taken effect, but a tool of the job may still be running. Cancel again to wait longer."""

    def __init__(self, job: Job, why: str) -> None:
        super().__init__(f"job {job.action_id!r} can begin no new call, but {why}; ask again")
        self.job = job


class Running(Commands):
    @command(CALLERS)
    def admit(self, who: Principal, request: Request) -> JobState:
        """Queue a job, or return the one that this same request started before."""
        require_valid(request.operation, request.input)
        self.offer.require_startable(who, request)
        require_own_states(self._jobs, who, request)
        self.offer.require_room(self._jobs, who, request.crew_id, request.options.concurrency_key, request.action_id)
        return self._jobs.admit(request, crews=who.crews)

    @command(CALLERS_AND_OPERATORS)
    def resume(self, who: Principal, action_id: str, *, accept_changes: bool = False) -> JobState:
        if not isinstance(accept_changes, bool):
            raise InvalidRequest("accept_changes must be True or False")
        return self._jobs.resume(self._runnable(who, action_id).action_id, accept_changes=accept_changes)

    @command(CALLERS_AND_OPERATORS)
    def fork(
        self,
        who: Principal,
        source_id: str,
        action_id: str | None = None,
        from_step: str | None = None,
        from_row: int | None = None,
    ) -> JobState:
        source = self._runnable(who, source_id)
        for name, value in (("action_id", action_id), ("from_step", from_step)):
            if value is not None:
                checked_id(value, name)
        self.offer.require_room(self._jobs, who, source.crew_id, source.options.concurrency_key, action_id)
        return self._jobs.fork(source.action_id, action_id, forks.checked_start(from_step, from_row), crews=who.crews)

    @command(CALLERS_AND_OPERATORS)
    def answer(
        self, who: Principal, action_id: str, text: str | None, request_id: str | None = None, option: str | None = None
    ) -> JobState:
        job = self._runnable(who, action_id)
        return feedback.give_feedback(self._jobs, job.action_id, request_id, text, option=option)

    @command(CALLERS_AND_OPERATORS)
    def cancel(
        self,
        who: Principal,
        action_id: str,
        reason: str | None,
        *,
        seconds: float,
        wait: Callable[[], object],
        on_requested: Callable[[], object] = lambda: None,
    ) -> Procedure[JobState]:
        """End a job for good, and return it once its work has stopped. After `seconds`, raise `NotYetStopped`.

        `wait` returns when the job may have changed. This is a procedure, so that a server waits without a thread.
        """
        give_up = time.monotonic() + seconds
        job = yield from blocking(partial(self._request_cancel, who, action_id, reason))
        if not job.compensation:
            on_requested()
        undos_end = inf
        while job.status == "running" and time.monotonic() < undos_end:
            if job.compensation:
                undos_end = min(undos_end, give_up, time.monotonic() + _UNDO_SECONDS)
            elif time.monotonic() > give_up:
                raise NotYetStopped(job.view(), "a tool is still running")
            yield wait
            job = yield from blocking(partial(self._jobs.states.get, action_id))
        while job.children and (yield from blocking(partial(children.cancel_descendants, self._jobs, job, who.name))):
            if time.monotonic() > give_up:
                raise NotYetStopped(job.view(), "a tool of one of its children is still running")
            yield wait
        if job.uncertain_outcome and (yield from blocking(partial(recovery.may_still_act, self._jobs, job))):
            raise NotYetStopped(job.view(), "a silent node may still be running a tool")
        return job

    def _request_cancel(self, who: Principal, action_id: str, reason: str | None) -> JobState:
        self._require_own(who, action_id=action_id)
        # A procedure's body runs after `command` has returned.
        with acting_as(who.name):
            return self._jobs.request_stop(action_id, "cancel", reason)
