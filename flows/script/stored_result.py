"""A kickoff's result with its types, kept in the journal for a script that is run again after its job has completed."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from crewledger.flows.engine.memory import opening
from crewledger.flows.engine.memory.credentials import is_credential
from crewledger.flows.engine.scopes.run import Run
from crewledger.flows.model.errors import Conflict
from crewledger.flows.model.job import JobState
from crewledger.flows.registry.entries import is_a
from crewledger.flows.store.records import Record
from crewledger.receipts import UnstorableValue, codec
from crewledger.receipts.codec import Tree

log = logging.getLogger("crewledger")

_NOTE = "result"


class _WithoutCredentials(codec.Encoder):
    def fields(self, members: Mapping[str, Any]) -> dict[str, Tree]:
        secret = {
            name: codec.opaque(value) for name, value in members.items() if is_credential(name, value, of_a_flow=True)
        }
        return super().fields(members) | secret


def store(run: Run, target: Any, result: Any) -> None:
    kept: dict[str, Tree] = {}
    if is_a(target, "Flow"):
        kept["state"] = _WithoutCredentials(finite=False, stand_in=codec.opaque).tree(target.state)
        kept["returns_state"] = result is target.state
    try:
        kept["value"] = codec.encode(result, "result")
    except UnstorableValue as refusal:
        kept["unstorable"] = str(refusal)
    run.note(_NOTE, result=kept)


def load(job: JobState, records: list[Record], target: Any) -> Any:
    """Return the stored result, and leave the caller's Flow as its kickoff did."""
    notes = [record for record in records if (record.kind, record.name) == ("note", _NOTE)]
    if not notes:
        raise Conflict(f"job {job.action_id!r} was not run by `durable`; read its output with Runtime.get")
    kept = max(notes, key=lambda note: note.began).body["result"]
    if is_a(target, "Flow"):
        _restore_state(job, target, kept["state"])
        if kept["returns_state"]:
            return target.state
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
