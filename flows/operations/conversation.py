"""One turn of a conversational Flow.

CrewAI would load the history from `@persist`, which after a crash already holds this turn's message. So the history
is read once, here, and journaled.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from crewledger.flows import seams
from crewledger.flows.engine.calls import recorded
from crewledger.flows.engine.scopes.scope import current_scope
from crewledger.flows.model.errors import Conflict, InvalidRequest
from crewledger.flows.operations.state_ids import claim_state_id, settle_state_id
from crewledger.flows.operations.work import Work
from crewledger.flows.store import sessions
from crewledger.receipts import UnstorableValue, codec
from crewledger.receipts.support.procedure import drive

State = dict[str, Any]
_SEAM = "features.conversation"


def is_turn(work: Work, flow: Any, inputs: dict[str, Any]) -> bool:
    if "message" not in inputs and not _session_of(work):
        return False
    if _SEAM in seams.turned_off():
        if getattr(flow, "conversational", False) or hasattr(flow.state, "current_user_message"):
            seams.require_feature(work.scope, _SEAM)
        return False
    from crewledger.flows.seams.features.conversation import is_conversational

    return is_conversational(flow)


def take_turn(work: Work, flow: Any, inputs: dict[str, Any], default_id: str) -> Any:
    from crewledger.flows.seams.features.conversation import keep_private_results_private, set_state

    message, session_id = inputs.get("message"), _session_of(work)
    if not isinstance(message, str) or not message.strip():
        raise InvalidRequest('a turn of a conversational Flow needs the input "message", as text that is not blank')
    if session_id:
        default_id = _state_id_of_session(work, flow, inputs, session_id)
        inputs = {name: value for name, value in inputs.items() if name != "id"}
    settle_state_id(work, flow, inputs, default_id)
    state_id = str(inputs.get("id", flow.state.id))

    before = _once("conversation_before", partial(_history, work, flow, inputs))
    fields = type(flow.state).model_fields
    given = {name: value for name, value in inputs.items() if name != "message" or name in fields}
    set_state(flow, {**deepcopy(before["state"] or {}), **given, "id": state_id})
    if work.scope.run.job.attempt > 1 or work.scope.run.job.forked_from:
        keep_private_results_private(flow)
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


def _state_id_of_session(work: Work, flow: Any, inputs: dict[str, Any], session_id: str) -> str:
    """`@persist` saves the state under this id, in a file that crews share, where another crew may have taken it."""
    if inputs.get("id", session_id) != session_id:
        raise InvalidRequest("the state of a session has the session's id; leave out the input `id`")
    crew_id = work.scope.run.job.crew_id
    for state_id in (session_id, f"{crew_id}/{session_id}"):
        if work.stores.states.crew_of("state_id", state_id) in (None, crew_id) and claim_state_id(work, flow, state_id):
            return state_id
    raise Conflict("the session_id names a state of another crew; use another id")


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
    try:
        return {"turn": turn, "state": codec.decode(state)}
    except UnstorableValue:
        # A deploy has renamed a class. The state's own annotations can still rebuild the value.
        return {"turn": turn, "state": codec.plain(state)}


def _state_to_keep(work: Work, flow: Any, before: dict[str, Any]) -> State:
    dumped = flow.state.model_dump(by_alias=False)
    # A dump would lose the classes of values, so it stands in only for one that cannot be stored as it is.
    state = {name: value if _is_storable(value) else dumped[name] for name, value in flow.state if name in dumped}
    # Only a turn that failed and was resumed can have been overtaken.
    if work.scope.run.job.attempt > 1 and (latest := _latest_turn(work))["turn"] not in (None, before["turn"]):
        state = _on_top_of(latest["state"], before["state"] or dict(type(flow.state).model_construct()), state)
    try:
        codec.encode(state, "the state")
    except UnstorableValue as refusal:
        raise InvalidRequest(f"a session cannot keep {refusal}; give that field `Field(exclude=True)`") from refusal
    return state


def _is_storable(value: Any) -> bool:
    try:
        codec.encode(value)
    except UnstorableValue:
        return False
    return True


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
