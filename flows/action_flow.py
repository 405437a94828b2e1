"""The life of a job. The server, the command line and `Runtime` all drive this one Flow, once for each attempt."""

from __future__ import annotations

from typing import Any

from crewai.flow.flow import listen, or_, router, start
from crewai.flow.persistence import persist

from crewledger.flows.attempt import Attempt
from crewledger.flows.operations.run import run
from crewledger.flows.persistence import JobPersistence
from crewledger.flows.seams.internal_flow import InternalFlow


@persist(JobPersistence())
class ActionFlow(InternalFlow):
    attempt: Any = None

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt=attempt, persistence=JobPersistence.of(attempt))

    @start()
    async def claim(self) -> None:
        """Only a queued job whose time is not up may run. Claiming it takes the next fencing number."""
        self.adopt(self.attempt.claim())

    @router(claim)
    async def choose(self) -> str:
        return self.state.operation if self.attempt.claimed else "already done"

    @listen("run")
    def run_target(self) -> None:
        self.attempt.perform(run)

    @listen(or_(run_target))
    async def settle(self) -> None:
        """Completed, failed, parked or waiting. `@persist` then syncs that state together with its last event."""
        self.attempt.settle()
