"""`knowledge_query` and `memory_reset`: a crew's stores, without running it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from crewai import Agent, Crew

from crewledger.flows import seams
from crewledger.flows.crew_files.crew_storage import folder_of
from crewledger.flows.crew_files.shared_folders import STORAGE, stop_unless_shared
from crewledger.flows.engine.call_policy import CallPolicy
from crewledger.flows.model import gateway_json
from crewledger.flows.model.errors import Conflict
from crewledger.flows.operations.work import Work
from crewledger.flows.store.tasks import forget_tasks


def knowledge_query(work: Work) -> dict[str, Any]:
    found = work.target.query_knowledge(**work.input) if isinstance(work.target, Crew) else None
    return {"results": gateway_json.coerce(found or [])}


def memory_reset(work: Work) -> dict[str, Any]:
    command = work.input["command_type"]
    if command != "kickoff_outputs":
        stop_unless_shared(work.scope, STORAGE, folder_of(work.scope.run.job.crew_id).parent)
    if not (resets := _resets(work, command)):
        raise Conflict(f"{work.scope.run.job.crew_id!r} has no {command.replace('_', ' ')} to reset")

    def reset_all(command_type: str) -> None:
        for reset in resets:
            reset()

    work.conclude("memory_reset", CallPolicy("effect", idempotent=True), reset_all, command_type=command)
    return {"status": "completed", "command_type": command}


def _resets(work: Work, command: str) -> list[Callable[[], None]]:
    target, crew_id = work.target, work.scope.run.job.crew_id
    resets: list[Callable[[], None]] = []
    if command in ("kickoff_outputs", "all"):
        resets.append(partial(forget_tasks, work.stores.database, crew_id))
    if command in ("memory", "all"):
        seams.require_feature(work.scope, "features.memory")
        from crewledger.flows.seams.features.memory import memories_of

        # As in CrewAI, a memory is emptied whole, and a scoped view of one only within its scope.
        resets += [getattr(memory, "reset_all", None) or memory.reset for memory in memories_of(target)]
    if command in ("knowledge", "agent_knowledge", "all"):
        seams.require_feature(work.scope, "features.knowledge")
    if command in ("knowledge", "agent_knowledge", "all") and isinstance(target, Crew):
        resets += [knowledge.reset for knowledge in _knowledge_of(target, agents_only=command == "agent_knowledge")]
    elif command in ("knowledge", "all"):
        from crewledger.flows.seams.features.knowledge import erase_knowledge

        # The crews inside a Flow, and so their knowledge, cannot be found without running it.
        resets.append(partial(erase_knowledge, crew_id))
    return resets


def _knowledge_of(crew: Crew, *, agents_only: bool) -> list[Any]:
    for agent in crew.agents:
        # CrewAI gives an agent its knowledge only at kickoff.
        if isinstance(agent, Agent):
            agent.set_knowledge(crew_embedder=crew.embedder)
    holders: list[Any] = [*crew.agents] if agents_only else [crew, *crew.agents]
    return [holder.knowledge for holder in holders if holder.knowledge]
