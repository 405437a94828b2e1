"""One turn of a conversational Flow.

CrewAI would load the history from `@persist`, which after a crash already holds this turn's message. So the history
is read once, here, and journaled.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from crewledger.flows.engine.calls import recorded
from crewledger.flows.engine.scopes.scope import current_scope
from crewledger.flows.model.errors import Conflict, InvalidRequest
from crewledger.flows.operations.state_ids import settle_state_id
from crewledger.flows.operations.work import Work
from crewledger.flows.store import sessions
from crewledger.receipts import UnstorableValue, codec
from crewledger.receipts.support.procedure import drive

State = dict[str, Any]


def is_turn(work: Work, flow: Any, inputs: dict[str, Any]) -> bool:
    return flow._is_conversational_enabled() and bool("message" in inputs or _session_of(work))


def take_turn(work: Work, flow: Any, inputs: dict[str, Any], default_id: str) -> Any:
    message, session_id = inputs.get("message"), _session_of(work)
    if not isinstance(message, str) or not message.strip():
        raise InvalidRequest('a turn of a conversational Flow needs the input "message", as text that is not blank')
    if session_id:
        _require_own_id(work, inputs, session_id)
    settle_state_id(work, flow, inputs, session_id or default_id)
    state_id = str(inputs.get("id", flow.state.id))

    before = _once("conversation_before", partial(_history, work, flow, inputs))
    if before["state"]:
        flow._restore_state({**before["state"], "id": state_id})
    fields = type(flow.state).model_fields
    if given := {name: value for name, value in inputs.items() if name != "message" or name in fields}:
        flow._initialize_state(given)
    flow._skip_persistence_restore = True
    if work.scope.run.job.attempt > 1 or work.scope.run.job.forked_from:
        _keep_private_results_private(flow)
    try:
        result = flow.handle_turn(message, session_id=state_id)
    finally:
        flow.finalize_session_traces()
    if session_id:
        _once(sessions.TURN_RECORD, partial(_state_to_keep, work, flow, before))
    return result


def _session_of(work: Work) -> str | None:
    job = work.scope.run.job
    return job.options.session_id if job.operation == "run" else None


def _require_own_id(work: Work, inputs: dict[str, Any], session_id: str) -> None:
    """The session's id becomes the id of the Flow's state, under which `@persist` saves it."""
    if inputs.get("id", session_id) != session_id:
        raise InvalidRequest("the state of a session has the session's id; leave out the input `id`")
    if work.stores.states.crew_of("state_id", session_id) not in (None, work.scope.run.job.crew_id):
        raise Conflict("the session_id names a state of another crew; use another id")


def _keep_private_results_private(flow: Any) -> None:
    """CrewAI knows a result that a step has recorded as private by its identity, which a replayed text has lost."""

    def is_public(result: Any) -> bool:
        recorded_results = getattr(flow, "_turn_recorded_results", ())
        return result not in recorded_results and bool(type(flow)._is_public_turn_result(flow, result))

    vars(flow)["_is_public_turn_result"] = is_public


def _once(name: str, body: Callable[[], Any]) -> Any:
    scope = current_scope.get()
    assert scope
    return drive(recorded.call(scope, "memo", name, body))


def _history(work: Work, flow: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    if _session_of(work):
        return _latest_turn(work)
    persisted = flow.persistence.load_state(inputs["id"]) if "id" in inputs and flow.persistence else None
    return {"turn": None, "state": persisted}


def _latest_turn(work: Work) -> dict[str, Any]:
    turn, state = sessions.copy_latest(work.stores.database, work.scope.run.job) or (None, None)
    return {"turn": turn, "state": codec.decode(state)}


def _state_to_keep(work: Work, flow: Any, before: dict[str, Any]) -> State:
    state: State = flow.state.model_dump()
    # Only a turn that failed and was resumed can have been overtaken.
    if work.scope.run.job.attempt > 1 and (latest := _latest_turn(work))["turn"] not in (None, before["turn"]):
        state = _on_top_of(latest["state"], before["state"] or type(flow.state).model_construct().model_dump(), state)
    try:
        codec.encode(state, "the state")
    except UnstorableValue as refusal:
        raise InvalidRequest(f"a session cannot keep {refusal}; give that field `Field(exclude=True)`") from refusal
    return state


def _on_top_of(latest: Any, before: Any, after: Any) -> Any:
    """What this turn changed from `before` to `after`, applied to what later turns have left."""
    if after == before:
        return latest
    if all(isinstance(each, dict) for each in (latest, before, after)):
        return latest | {
            name: _on_top_of(latest[name], before.get(name, type(value)() if isinstance(value, list) else None), value)
            if name in latest
            else value
            for name, value in after.items()
        }
    if all(isinstance(each, list) for each in (latest, before, after)):
        # A turn may also have trimmed the list.
        appended = after[: len(before)] == before
        return latest + (after[len(before) :] if appended else [item for item in after if item not in before])
    return after
