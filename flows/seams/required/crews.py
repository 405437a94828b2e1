"""A crew's kickoff is a scope, so that crews which run side by side keep their calls apart."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from crewai import Crew

from crewledger.flows.engine.calls import containers
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import around
from crewledger.flows.seams.required.crew_hooks import adopt_hooks
from crewledger.flows.seams.required.model_identity import input_files_digest
from crewledger.receipts.support.procedure import Procedure

#: The seams for memory and knowledge each add a function, which takes a crew or a Flow.
store_adopters: list[Callable[[Any], None]] = []


def install() -> None:
    around(Crew, ("kickoff", "akickoff"), _kickoff)


def adopt_stores(target: Any) -> None:
    """Give a crew or a Flow that was made at import the stores of the job's registry entry."""
    for adopt in store_adopters:
        adopt(target)


def _kickoff(scope: Scope, original: Callable[..., Any], crew: Crew, /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    body = partial(original, crew, *args, **kwargs)
    if crew.stream:
        # This call returns a stream, whose thread kicks off again.
        return (yield body)
    adopt_stores(crew)
    adopt_hooks(scope, crew)
    inputs = args[0] if args else kwargs.get("inputs")
    files = input_files_digest(1, args, kwargs)
    inner, record = yield from containers.open_kickoff(scope, "crew", crew.name or "crew", crew, inputs, files)
    return (yield from containers.enter_container(inner, record, body))
