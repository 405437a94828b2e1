"""`run`: kick off a crew or a Flow."""

from __future__ import annotations

from functools import partial
from typing import Any

from crewai import Crew
from crewai.flow.async_feedback.types import HumanFeedbackPending

from crewledger.flows.engine.calls.results import describe
from crewledger.flows.model.errors import Conflict
from crewledger.flows.operations import conversation
from crewledger.flows.operations.state_ids import settle_state_id
from crewledger.flows.operations.work import Work


def run(work: Work) -> dict[str, Any]:
    result = work.registry.around_kickoff(work.scope, work.target, work.input, partial(kick_off, work))
    return describe(result) | work.usage()


def kick_off(work: Work, target: Any, inputs: dict[str, Any], state_id: str | None = None, **options: Any) -> Any:
    # Tokens reach the event log either way, and a streaming kickoff would return before its work is done.
    target.stream = False
    if isinstance(target, Crew):
        return target.kickoff(inputs, **options)
    state_id = state_id or work.scope.run.job.id
    if conversation.is_turn(work, target, inputs):
        result = conversation.take_turn(work, target, inputs, state_id)
    else:
        settle_state_id(work, target, inputs, state_id)
        # Given inputs, even none, CrewAI dumps a typed state and validates it again.
        result = target.kickoff(inputs or None, **options)
    if isinstance(result, HumanFeedbackPending):
        raise Conflict("the Flow paused for its own feedback provider, which a job cannot wait for")
    return result
