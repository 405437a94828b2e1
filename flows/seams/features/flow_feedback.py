"""Where a Flow would read the terminal or pause: `@human_feedback` and `Flow.ask`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from functools import partial
from typing import Any

from crewai.flow.async_feedback.providers import ConsoleProvider
from crewai.flow.async_feedback.types import HumanFeedbackPending
from crewai.flow.runtime import Flow

from crewledger.flows.engine.call_policy import call_policy_of
from crewledger.flows.engine.calls import containers, recorded
from crewledger.flows.engine.calls.questions import ask
from crewledger.flows.engine.calls.results import describe
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.model.errors import Conflict
from crewledger.flows.seams.patching import around, instead
from crewledger.receipts.support.procedure import Procedure, drive, drive_async

_answered: ContextVar[_Answered | None] = ContextVar("crewledger_answered", default=None)
#: Carries the option that a person chose from the question to the routing, which follows it in the same task.
_chosen: ContextVar[str | None] = ContextVar("crewledger_chosen", default=None)


def install() -> None:
    around(Flow, "_run_human_feedback_step", _review)
    around(Flow, "ask", _ask)
    instead(Flow, "_resolve_feedback_provider", lambda scope, original, *args: _Reviewer(scope, original(*args)))
    instead(Flow, "_resolve_input_provider", lambda _, original, flow: _answered.get() or original(flow))
    instead(Flow, "_finalize_human_feedback", _take_chosen_route)
    instead(Flow, "_collapse_to_outcome", _choose_route)


def _review(scope: Scope, original: Callable[..., Any], flow: Any, step: str, /, *args: Any) -> Procedure[Any]:
    """The question, and the model call that reads a route from its answer, are kept apart from the Flow's steps."""
    inner, record, _ = yield from containers.open_container(scope, "review", step, recorded.slug(step))
    return (yield from containers.enter_container(inner, record, partial(original, flow, step, *args)))


class _Reviewer:
    """Asks the Flow's own provider, once. Without one, or if that pauses the Flow, the job waits for its answer."""

    def __init__(self, scope: Scope, own: Any) -> None:
        self._scope, self._own = scope, own

    def request_feedback(self, context: Any, flow: Any) -> str | Coroutine[Any, Any, str]:
        """CrewAI calls this on a thread, and awaits a coroutine on its loop, where the loser of a race is cancelled."""
        if not _reads_terminal(self._own):
            request = self._own.request_feedback
            body = partial(_unless_pending, partial(request, context, flow))
            resumable = bool(call_policy_of(request))
            answer = drive(recorded.call(self._scope, "callback", "feedback", body, resumable=resumable))
            if answer is not None:
                return str(answer)
        return self._wait(context)

    async def _wait(self, context: Any) -> str:
        output = describe(context.method_output)["raw"]
        routes = {"options": context.emit, "default": context.default_outcome} if context.emit else {}
        answer = await drive_async(ask(self._scope, context.message, output, step=context.method_name, **routes))
        if isinstance(answer, dict):
            _chosen.set(answer["option"])
            answer = answer["feedback"]
        return answer or ""


async def _unless_pending(request: Callable[[], Any]) -> str | None:
    try:
        answer = request()
        return str(await answer if inspect.isawaitable(answer) else answer)
    except HumanFeedbackPending:
        return None


async def _take_chosen_route(_: Scope, original: Callable[..., Any], flow: Any, **review: Any) -> Any:
    """With an option, the feedback is only a comment, and no model reads a route from it."""
    if (option := _chosen.get()) is None:
        return await original(flow, **review)
    _chosen.set(None)
    if option not in (review["emit"] or ()):
        raise Conflict(f"the option {option!r} was chosen, and is no longer a route of {review['method_name']!r}")
    result = await original(flow, **review | {"emit": None})
    result.outcome = option
    return result


def _choose_route(_: Scope, original: Callable[..., str], flow: Any, feedback: str, outcomes: Any, llm: Any) -> str:
    """Feedback that is a route's name chooses it without a model call."""
    said = feedback.strip()
    named = [said] if said in outcomes else [outcome for outcome in outcomes if outcome.casefold() == said.casefold()]
    return named[0] if len(named) == 1 else original(flow, feedback, outcomes, llm)


class _Answered:
    def __init__(self, answer: str | None) -> None:
        self._answer = answer

    def request_input(self, *_: Any, **__: Any) -> str | None:
        return self._answer


def _ask(
    scope: Scope,
    original: Callable[..., Any],
    flow: Any,
    message: str,
    timeout: float | None = None,
    metadata: dict[str, Any] | None = None,
) -> Procedure[Any]:
    if not _reads_terminal(flow._resolve_input_provider()):
        body = partial(original, flow, message, timeout, metadata)
        return (yield from recorded.call(scope, "callback", "ask", body))
    # Ask before calling CrewAI, which would catch the exception that stops the job and return no answer.
    answer = yield from ask(scope, str(message), timeout=timeout)
    token = _answered.set(_Answered(answer and answer.strip()))
    try:
        return (yield partial(original, flow, message, None, metadata))
    finally:
        _answered.reset(token)


def _reads_terminal(provider: Any) -> bool:
    return provider is None or type(provider) is ConsoleProvider
