"""Sending signals."""

from __future__ import annotations

from typing import Any

from crewledger.flows.model.job import JobState
from crewledger.flows.model.principal import CALLERS_AND_OPERATORS, Principal
from crewledger.flows.service import signals
from crewledger.flows.service.commands.base import Commands, command


class Signalling(Commands):
    @command(CALLERS_AND_OPERATORS)
    def signal(
        self, who: Principal, action_id: str, name: str, payload: Any = None, signal_id: str | None = None
    ) -> JobState:
        return signals.send(self._jobs, self._runnable(who, action_id), name, payload, signal_id)
