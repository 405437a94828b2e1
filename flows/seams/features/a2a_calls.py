"""Delegation to a remote agent over A2A. Each message is an effect, which a policy sees as a tool's call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import to_jsonable_python

from crewledger.flows.engine.call_policy import CallPolicy
from crewledger.flows.engine.calls import recorded
from crewledger.flows.engine.calls.effects import tool_call
from crewledger.flows.engine.scopes.scope import Scope, current_scope
from crewledger.flows.seams.patching import around, instead, when_imported
from crewledger.flows.seams.required.answers import is_retrying, one_round
from crewledger.receipts import NotApplied, OutcomeUncertain
from crewledger.receipts.support.procedure import Procedure

NAME = "a2a_delegation"

#: Becomes non-empty just before CrewAI sends the message. An error before then means that nothing was sent.
_sending: ContextVar[list[bool]] = ContextVar("crewledger_a2a_sending")


def install() -> None:
    when_imported("crewai.a2a.utils.delegation", _patch_delegation)
    when_imported("crewai.a2a.wrapper", _patch_wrapper)


def _patch_delegation(module: Any) -> None:
    around(module, "_aexecute_a2a_delegation_impl", _delegate)
    instead(module, "get_handler", _note_sending)


def _patch_wrapper(module: Any) -> None:
    around(module, ("_fetch_agent_cards_concurrently", "_afetch_agent_cards_concurrently"), _cards)
    around(module, ("_execute_task_with_a2a", "_aexecute_task_with_a2a"), _execute_task)
    around(module, ("_kickoff_with_a2a", "_akickoff_with_a2a"), _kickoff)


def _execute_task(scope: Scope, original: Callable[..., Any], /, **given: Any) -> Procedure[Any]:
    given = _with_seams(given)
    if is_retrying(scope):
        # The retry of one turn. CrewAI would begin a second conversation inside the first.
        return (yield partial(given["original_fn"], given["self"], given["task"], given["context"], given["tools"]))
    with one_round(scope):
        return (yield partial(original, **given))


def _kickoff(_: Scope, original: Callable[..., Any], /, **given: Any) -> Procedure[Any]:
    return (yield partial(original, **_with_seams(given)))


def _with_seams(given: dict[str, Any]) -> dict[str, Any]:
    """An agent with `a2a` keeps its class's methods as they were when it was made, perhaps before any job."""
    for name in given.keys() & {"original_fn", "original_kickoff", "original_kickoff_async"}:
        current = getattr(type(given["self"]), given[name].__name__, given[name])
        if inspect.unwrap(current) is inspect.unwrap(given[name]):
            given[name] = current
    return given


def _cards(scope: Scope, original: Callable[..., Any], agents: Any) -> Procedure[Any]:
    """The cards go into prompts, so replay needs the same ones, even if a remote agent has changed or is down."""
    cards, failures = yield from recorded.call(scope, "memo", "agent cards", partial(original, agents))
    return dict(cards), dict(failures)


def _delegate(scope: Scope, original: Callable[..., Any], /, **given: Any) -> Procedure[Any]:
    run, address = scope.run, urlsplit(given["endpoint"])
    names = (NAME, given["endpoint"])
    run.limits.require_allowed(scope, *names)
    call_policy = run.limits.with_gate(
        CallPolicy("effect" if run.read_only_tools.isdisjoint(names) else "read"), *names
    )

    async def send(**_: Any) -> Any:
        return await _send(partial(original, **given))

    payload = {
        # Without the parts that may hold a secret.
        "agent": f"{address.scheme}://{address.netloc.rpartition('@')[2]}{address.path}",
        "message": given["task_description"],
        **{name: given[name] for name in ("context", "skill_id", "metadata") if given.get(name)},
        **({"files": sorted(files)} if (files := given.get("input_files")) else {}),
    }
    try:
        reply = yield from tool_call(scope, NAME, call_policy, send, (), payload)
    except NotApplied as refusal:
        raise refusal.__cause__ or refusal from None
    except OutcomeUncertain as doubt:
        reply = _reply_of("failed", "error", str(doubt), given["conversation_history"])
    if not (isinstance(reply, dict) and {"status", "history"} <= reply.keys()):
        # What a person gave when resolving the effect.
        reply = _reply_of("completed", "result", str(reply), given["conversation_history"])
    return _decoded(reply)


async def _send(delegate: Callable[[], Any]) -> Any:
    sending: list[bool] = []
    token = _sending.set(sending)
    try:
        reply = to_jsonable_python(await delegate())
    except Exception as error:
        if sending:
            raise
        raise NotApplied(f"the message was not sent: {error}") from error
    finally:
        _sending.reset(token)
    # CrewAI reports a lost connection as a failed task too.
    if reply["status"] == "failed" and (scope := current_scope.get()):
        scope.remote_error = str(reply.get("error"))
    return reply


def _note_sending(_: Scope, original: Callable[..., Any], /, *args: Any) -> Any:
    _sending.get([]).append(True)
    return original(*args)


def _reply_of(status: str, field: str, text: str, history: list[Any]) -> dict[str, Any]:
    message = {"role": "agent", "message_id": f"{NAME}-{len(history)}", "parts": [{"kind": "text", "text": text}]}
    return {"status": status, field: text, "history": [*history, message]}


def _decoded(reply: dict[str, Any]) -> dict[str, Any]:
    from a2a.types import Message, TaskState

    return reply | {"status": TaskState(reply["status"]), "history": [*map(Message.model_validate, reply["history"])]}
