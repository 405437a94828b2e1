"""Starting a job, going on with it, and stopping it."""

from __future__ import annotations

import time
import uuid
from typing import Any

from typing_extensions import Unpack

from crewledger.flows.api.base import Base, deadline_after, require_flag
from crewledger.flows.api.endpoint import post
from crewledger.flows.model.headers import ACTION_ID_AS_KEY
from crewledger.flows.model.principal import Principal
from crewledger.flows.model.request import Request, trimmed_id
from crewledger.flows.model.start_options import StartKeywords, StartOptions
from crewledger.flows.model.views import Job
from crewledger.flows.runner.async_methods import async_method
from crewledger.flows.service.commands.running import NotYetStopped
from crewledger.flows.service.job_service import JobService
from crewledger.receipts.support.errors import StoreUnavailable
from crewledger.receipts.support.procedure import drive


class Running(Base):
    def start(
        self,
        crew_id: str,
        inputs: dict[str, Any] | None = None,
        *,
        action_id: str | None = None,
        timeout_ms: int | None = None,
        operation: str = "run",
        **options: Unpack[StartKeywords],
    ) -> Job:
        """Run a job until it ends or waits. `inputs` is the operation's input, as over HTTP.

        The same action id and inputs give the same job again. If that was cut short by a crash, it is recovered.
        """
        return self._admit(crew_id, inputs, action_id, timeout_ms, operation, options, wait=True)

    def submit(
        self,
        crew_id: str,
        inputs: dict[str, Any] | None = None,
        *,
        action_id: str | None = None,
        timeout_ms: int | None = None,
        operation: str = "run",
        **options: Unpack[StartKeywords],
    ) -> Job:
        """As `start`, but return as soon as the job is stored."""
        return self._admit(crew_id, inputs, action_id, timeout_ms, operation, options, wait=False)

    def resume(self, job_id: str, *, accept_changes: bool = False, wait: bool = True) -> Job:
        """Go on with an interrupted or failed job. A step that was cut short is entered again.

        With `accept_changes` it goes on with code that differs from its journal, and keeps what it has done.
        """
        action_id = self._to_continue(job_id, require_flag(wait, "wait"), at_rest=True)
        job = self._ask(
            Job,
            lambda service, who: service.resume(who, action_id, accept_changes=accept_changes).view(),
            # Sent twice, it could wave through a second stop that nobody has looked at.
            post("jobs", action_id, "resume", body={"accept_changes": accept_changes}),
        )
        return self._go_on(job, wait)

    def recover(self, job_id: str) -> Job:
        """Do as a server does after a crash: go on if nothing can repeat, and otherwise stop for review."""
        return self._go_on(self.get(self._to_continue(job_id, wait=True)), wait=True)

    def fork(
        self,
        job_id: str,
        *,
        action_id: str | None = None,
        from_step: str | None = None,
        from_row: int | None = None,
        wait: bool = True,
    ) -> Job:
        """Run a new job that keeps the job's work before `from_step` or the timeline's `from_row`, or all of it."""
        new_id = action_id_or_new(action_id)
        from_step = None if from_step is None else trimmed_id(from_step, "from_step")
        body = {"action_id": new_id, "from_step": from_step, "from_row": from_row}
        source = self._to_continue(job_id, require_flag(wait, "wait"), at_rest=True)
        job = self._ask(
            Job,
            lambda service, who: service.fork(who, source, new_id, from_step, from_row).view(),
            post("jobs", source, "fork", body=body, idempotent=True),
        )
        return self._go_on(job, wait)

    def cancel(self, job_id: str, reason: str | None = None, *, timeout: float | None = None) -> Job:
        """End a job for good, whichever process runs it. Returns once its work has stopped.

        If a tool still runs after `timeout` seconds, this raises `Conflict`. The job is cancelled all the same.
        """
        deadline, job = deadline_after(timeout), self.get(job_id)
        body = {"action_id": job.action_id, "crew_id": job.crew_id, "reason": reason}

        def local(service: JobService, who: Principal) -> Job:
            cancelling = service.cancel(
                who,
                job.action_id,
                reason,
                seconds=deadline - time.monotonic(),
                wait=lambda: self._while_stopping(job.action_id, deadline),
            )
            return drive(cancelling).view()

        while True:
            try:
                return self._ask(Job, local, post("jobs", job.action_id, "cancel", body=body, idempotent=True))
            except NotYetStopped as error:
                # A server waits only so long for each request.
                is_stopping = error.job.status == "running" or (error.job.children and error.job.children.running)
                if not is_stopping or time.monotonic() >= deadline:
                    raise

    start_async = async_method(start)
    submit_async = async_method(submit)
    resume_async = async_method(resume)
    recover_async = async_method(recover)
    fork_async = async_method(fork)
    cancel_async = async_method(cancel)

    def _admit(
        self,
        crew_id: str,
        inputs: dict[str, Any] | None,
        action_id: str | None,
        timeout_ms: int | None,
        operation: str,
        options: StartKeywords,
        *,
        wait: bool,
    ) -> Job:
        self._require_crew(crew_id := trimmed_id(crew_id, "crew_id"), wait)
        request = Request(
            crew_id,
            action_id_or_new(action_id),
            {} if inputs is None else inputs,
            operation,
            timeout_ms=timeout_ms,
            options=StartOptions.of(options),
            attended=wait,
            clock="wall" if wait else "executing",
            stream=not wait,
        )
        body = {name: getattr(request, name) for name in ("crew_id", "action_id", "input", "operation", "timeout_ms")}
        headers = {"Idempotency-Key": ACTION_ID_AS_KEY, "Prefer": "respond-async" + (", attended" if wait else "")}
        try:
            job = self._ask(
                Job,
                lambda service, who: service.admit(who, request).view(),
                post("jobs", body=body | request.options.given(), headers=headers, idempotent=True),
            )
        except StoreUnavailable as error:
            # The job may exist, under an id that the caller has never seen.
            error.args = (f"{error}; it is safe to send again with action_id={request.action_id!r}",)
            raise
        return self._go_on(job, wait)


def action_id_or_new(action_id: str | None) -> str:
    """A new id is made before the request is sent, so that a retry names the same job."""
    return f"act_{uuid.uuid4().hex}" if action_id is None else trimmed_id(action_id, "action_id")
