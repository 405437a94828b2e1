"""The life of a job. The server, the command line and `Runtime` all drive this one Flow, once for each attempt."""

from __future__ import annotations

from typing import Any

from crewai.flow.flow import listen, or_, router, start
from crewai.flow.persistence import persist

from crewledger.flows.attempt import Attempt
from crewledger.flows.operations import batch, evaluation, replay, run, stores, training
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
        self.attempt.perform(run.run)

    @listen("batch_run")
    def run_batch(self) -> None:
        self.attempt.perform(batch.batch_run)

    @listen("replay")
    def replay_from_task(self) -> None:
        self.attempt.perform(replay.replay)

    @listen("train")
    def train_crew(self) -> None:
        self.attempt.perform(training.train)

    @listen("test")
    def score_crew(self) -> None:
        self.attempt.perform(evaluation.evaluate)

    @listen("knowledge_query")
    def query_knowledge(self) -> None:
        self.attempt.perform(stores.knowledge_query)

    @listen("memory_reset")
    def reset_memory(self) -> None:
        self.attempt.perform(stores.memory_reset)

    @listen(or_(run_target, run_batch, replay_from_task, train_crew, score_crew, query_knowledge, reset_memory))
    async def settle(self) -> None:
        """Completed, failed, parked or waiting. `@persist` then syncs that state together with its last event."""
        self.attempt.settle()
