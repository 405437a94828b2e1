"""The id of a Flow's state: the input `id`, as in CrewAI, or else one of the job's."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from crewai.flow.persistence.sqlite import SQLiteFlowPersistence

from crewledger.flows.crew_files.shared_folders import stop_unless_shared
from crewledger.flows.model.errors import Conflict
from crewledger.flows.operations.work import Work
from crewledger.flows.seams.required.flow_steps import give_state_id
from crewledger.flows.store.state_owners import claim_state


def settle_state_id(work: Work, flow: Any, inputs: dict[str, Any], default: str) -> None:
    if "id" not in inputs:
        give_state_id(flow, default)
    elif isinstance(stock := flow.persistence, SQLiteFlowPersistence):
        path = Path(stock.db_path)
        stop_unless_shared(work.scope, f"folder of {path.name} (@persist)", path.parent)
    if not claim_state_id(work, flow, str(inputs.get("id", default))):
        raise Conflict(
            "the input `id` names a state of another crew; use another id, or give this Flow a persistence of its own"
        )


def claim_state_id(work: Work, flow: Any, state_id: str) -> bool:
    """Flows under `@persist` share one file by default, so an id belongs to the first crew that uses it there."""
    job, stores = work.scope.run.job, _stores(flow)
    # If the id is another job's state id, `JobService.admit` has checked that the caller may reach that job.
    if not stores or work.scope.run.is_dry or state_id == job.id or work.stores.states.crew_of("state_id", state_id):
        return True
    return all(claim_state(work.stores.database, store, state_id, job.crew_id) for store in stores)


def _stores(flow: Any) -> list[str]:
    """A name for each persistence that the Flow loads from or saves to."""
    backends = [flow.persistence] if flow.persistence else []
    if not flow._instance_persistence:
        of_steps = (step.persist for step in flow._definition.methods.values())
        backends += [flow._persist_backend_for(each) for each in of_steps if each and each.enabled]
    return sorted(
        {
            os.path.realpath(each.db_path) if isinstance(each, SQLiteFlowPersistence) else type(each).__qualname__
            for each in backends
        }
    )
