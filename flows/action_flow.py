"""The life of a job. The server, the command line and `Runtime` all run this one Flow, once for each attempt.

Steps that only change the state are `async`, which keeps them on the Flow's own thread.
"""

from __future__ import annotations

from crewai.flow.flow import listen, or_, router, start
from crewai.flow.persistence import persist
from pydantic import InstanceOf

from crewledger.flows.engine.attempt import Attempt
from crewledger.flows.operations import batch, evaluation, replay, run, stores, training, undo
from crewledger.flows.operations.work import Operation, perform
from crewledger.flows.persistence import JobPersistence
from crewledger.flows.registry.entries import Registry
from crewledger.flows.seams.required.internal_flow import InternalFlow
from crewledger.flows.service import compensation, recovery


@persist(JobPersistence())
class ActionFlow(InternalFlow):
    attempt: InstanceOf[Attempt]
    registry: InstanceOf[Registry]

    @start()
    async def claim(self) -> None:
        """A queued job runs if it has time left and its limits allow. Claiming it takes the next fencing number."""
        if job := recovery.claim(
            self.attempt.stores, self.attempt.action_id, self.attempt.owner, self.registry.limits_of
        ):
            self.adopt(job)
            self.attempt.open(job)

    @router(claim)
    async def choose_operation(self) -> str:
        if not self.attempt.claimed:
            return "not claimed"
        return "compensating" if self.state.compensation else self.state.operation

    @listen("run")
    def run_target(self) -> None:
        self._perform(run.run)

    @listen("batch_run")
    def run_batch(self) -> None:
        self._perform(batch.batch_run)

    @listen("replay")
    def rerun_from_task(self) -> None:
        self._perform(replay.replay)

    @listen("train")
    def train_crew(self) -> None:
        self._perform(training.train)

    @listen("test")
    def score_crew(self) -> None:
        self._perform(evaluation.evaluate)

    @listen("knowledge_query")
    def query_knowledge(self) -> None:
        self._perform(stores.knowledge_query)

    @listen("memory_reset")
    def reset_memory(self) -> None:
        self._perform(stores.memory_reset)

    @listen("compensating")
    def undo_effects(self) -> None:
        """A job with effects to undo is queued for this when it is cancelled, is rejected or fails for good."""
        self.attempt.perform(lambda scope, _: undo.undo_effects(scope, self.attempt.stores, self.registry))

    @router(
        or_(run_target, run_batch, rerun_from_task, train_crew, score_crew, query_knowledge, reset_memory, undo_effects)
    )
    async def choose_ending(self) -> str:
        """`@persist` saves the state that an ending leaves. A job that was "taken" is ended by whoever took it."""
        ending = self.attempt.conclude()
        if self.state.undoable:
            # It was set before the effect, which may have been refused, or found to be another job's.
            own, children = self.attempt.stores.ledger.undoable(self.state.id), self.state.children
            self.state.undoable = bool(own or (children and children.undoable))
        return ending

    @listen("completed")
    async def complete(self) -> None:
        self.attempt.end(self.state.complete, self.attempt.output)

    @listen("failed")
    async def fail(self) -> None:
        self.attempt.end(self.state.fail, self.attempt.error)

    @listen("needs_review")
    async def stop_for_review(self) -> None:
        self.attempt.end(self.state.fail, self.attempt.error, "needs_review")

    @listen("rejected")
    async def end_as_rejected(self) -> None:
        self.attempt.end(self.state.fail, self.attempt.error, "rejected")

    @listen("compensated")
    async def end_after_undoing(self) -> None:
        undos, uncertain = compensation.progress(self.attempt.stores, self.state)
        self.attempt.end(self.state.end_compensation, undos, uncertain)

    @listen(end_after_undoing)
    async def notice_resolutions(self) -> None:
        """A person may have resolved an effect while the ending was being saved."""
        if self.attempt.saved:
            compensation.catch_up(self.attempt.stores, self.state.action_id)

    @listen("waiting")
    async def wait(self) -> None:
        self.attempt.end(self.state.leave_memory, self.attempt.waits, self.attempt.owner_to_recover)

    @listen("queued")
    async def queue_again(self) -> None:
        """The process is shutting down, and another will go on with the job."""
        self.attempt.end(self.state.leave_memory, [], None)

    def _perform(self, operation: Operation) -> None:
        self.attempt.perform(lambda scope, given: perform(operation, scope, given, self.attempt, self.registry))
