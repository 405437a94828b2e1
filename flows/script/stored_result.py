"""A kickoff's result with its types, kept in the journal for a script that is run again after its job has completed."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from crewledger.flows.engine.memory import opening
from crewledger.flows.engine.memory.credentials import is_credential
from crewledger.flows.engine.scopes.run import Run
from crewledger.flows.model.errors import Conflict
from crewledger.flows.model.job import JobState
from crewledger.flows.registry import crew_copy
from crewledger.flows.registry.entries import is_a
from crewledger.flows.store.records import Record
from crewledger.receipts import UnstorableValue, codec
from crewledger.receipts.codec import Tree

log = logging.getLogger("crewledger")

_NOTE = "result"
#: Attributes of CrewAI's Flow. The first two are behind properties.
_READ_BY_CALLERS = {"_method_outputs", "_aggregated_usage_metrics", "human_feedback_history", "last_human_feedback"}
_TEXTS = [
    f"_original_{name}" for name in ("description", "expected_output", "output_file", "role", "goal", "backstory")
]


class _WithoutCredentials(codec.Encoder):
    def fields(self, members: Mapping[str, Any]) -> dict[str, Tree]:
        secret = {
            name: codec.opaque(value) for name, value in members.items() if is_credential(name, value, of_a_flow=True)
        }
        return super().fields(members) | secret


def _encoder() -> codec.Encoder:
    return _WithoutCredentials(finite=False, stand_in=codec.opaque)


def attributes(target: Any) -> dict[str, Tree]:
    """What a Flow holds for its caller beside its state: some attributes of CrewAI's, and those of its own class."""
    if not is_a(target, "Flow"):
        return {}
    stock: Any = next(kind for kind in type(target).__mro__ if kind.__module__.startswith("crewai."))
    held = {**vars(target), **(target.__pydantic_extra__ or {}), **target.__pydantic_private__}
    own = held.keys() - stock.model_fields.keys() - stock.__private_attributes__.keys()
    chosen = {name for name in own if not callable(held[name])} | (held.keys() & _READ_BY_CALLERS)
    return _encoder().fields({name: held[name] for name in chosen})


def store(run: Run, target: Any, result: Any, before: dict[str, Tree]) -> None:
    """`before` is what `attributes` gave before the kickoff. Only those that it has changed are kept."""
    kept: dict[str, Tree] = {}
    if is_a(target, "Flow"):
        kept["state"] = _encoder().tree(target.state)
        kept["returns_state"] = result is target.state
        kept["attributes"] = {name: tree for name, tree in attributes(target).items() if tree != before.get(name, ...)}
    elif target._inputs:
        # A `before_kickoff` may have changed them. Only those that the crew's texts name are needed again.
        texts = str(
            [part.__pydantic_private__.get(name) for part in (*target.tasks, *target.agents) for name in _TEXTS]
        )
        kept["inputs"] = _encoder().tree(
            {name: value for name, value in target._inputs.items() if f"{{{name}}}" in texts}
        )
    try:
        kept["value"] = codec.encode(result, "result")
    except UnstorableValue as refusal:
        kept["unstorable"] = str(refusal)
    run.note(_NOTE, result=kept)


def load(job: JobState, records: list[Record], target: Any) -> Any:
    """Return the stored result, and leave the caller's crew or Flow as its kickoff did."""
    notes = [record for record in records if (record.kind, record.name) == ("note", _NOTE)]
    if not notes:
        raise Conflict(f"job {job.action_id!r} was not run by `durable`; read its output with Runtime.get")
    kept = max(notes, key=lambda note: note.began).body["result"]
    if is_a(target, "Flow"):
        _restore_state(job, target, kept["state"])
        for name, tree in kept["attributes"].items():
            with suppress(UnstorableValue):
                setattr(target, name, codec.decode(tree))
        if kept["returns_state"]:
            return target.state
    elif is_a(target, "Crew") and "inputs" in kept:
        # A text that names a credential stays as it is.
        with crew_copy.borrowed(target, job.id) as crew, suppress(ValueError, UnstorableValue):
            crew._interpolate_inputs(codec.decode(kept["inputs"]))
    if "unstorable" in kept:
        raise UnstorableValue(
            f"job {job.action_id!r} has completed, but its {kept['unstorable']}; "
            "give that class a stored form with register_type, and use a new action id"
        )
    return codec.decode(kept["value"])


def _restore_state(job: JobState, flow: Any, state: Tree) -> None:
    opening.restore(flow.state, state)
    if lost := [name for name, tree in (opening.fields(state) or {}).items() if '{"$":"opaque"' in codec.dumps(tree)]:
        log.warning("job %r could not store these fields of its state, so they are not set: %s", job.action_id, lost)
