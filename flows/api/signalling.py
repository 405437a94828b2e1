"""Sending signals."""

from __future__ import annotations

import uuid
from typing import Any

from crewledger.flows.api.base import Base, require_flag
from crewledger.flows.api.endpoint import post
from crewledger.flows.model import gateway_json
from crewledger.flows.model.signals import checked_signal_id, checked_signal_name
from crewledger.flows.model.views import Job
from crewledger.flows.runner.async_methods import async_method


class Signalling(Base):
    def signal(
        self, job_id: str, name: str, payload: Any = None, *, signal_id: str | None = None, wait: bool = True
    ) -> Job:
        """Send JSON to the job's `wait_for(name)`. Signals with one `signal_id` count once.

        A job that is waiting for it is run on. Any other keeps the signal for later, and is returned as it is.
        """
        require_flag(wait, "wait")
        checked_signal_name(name)
        gateway_json.require_json(payload, "payload")
        # With an id, the request can be retried.
        key = f"sig_{uuid.uuid4().hex}" if signal_id is None else checked_signal_id(signal_id)
        action_id = self._to_continue(job_id, wait=False)
        awaited = wait and any(entry.get("name") == name for entry in self.get(action_id).waiting_for)
        job = self._ask(
            Job,
            lambda service, who: service.signal(who, action_id, name, payload, key).view(),
            post("jobs", action_id, "signals", name, body=payload, headers={"Idempotency-Key": key}, idempotent=True),
        )
        return self._go_on(job, awaited) if awaited or (job.phase == "queued" and job.attempt) else job

    signal_async = async_method(signal)
