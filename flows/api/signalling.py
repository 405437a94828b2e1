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
        """Send JSON to the job's `wait_for(name)`, and run the job on. Signals with one `signal_id` count once."""
        require_flag(wait, "wait")
        checked_signal_name(name)
        gateway_json.require_json(payload, "payload")
        # With an id, the request can be retried.
        key = f"sig_{uuid.uuid4().hex}" if signal_id is None else checked_signal_id(signal_id)
        action_id = self._to_continue(job_id, wait=False)
        job = self._ask(
            Job,
            lambda service, who: service.signal(who, action_id, name, payload, key).view(),
            post("jobs", action_id, "signals", name, body=payload, headers={"Idempotency-Key": key}, idempotent=True),
        )
        return self._go_on(job, wait)

    signal_async = async_method(signal)
