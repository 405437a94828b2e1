"""Where a crew would read the terminal: `human_input=True` tasks, training, and hooks that ask a person."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from crewai.agents.agent_executor import AgentExecutor
from crewai.core.providers.human_input import SyncHumanInputProvider
from crewai.hooks import LLMCallHookContext, ToolCallHookContext

from crewledger.flows.engine.call_policy import call_policy_of
from crewledger.flows.engine.calls import recorded
from crewledger.flows.engine.calls.questions import ask
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import around
from crewledger.receipts.support.procedure import Procedure

#: While a crew trains, the registry's function from a task and its answer to feedback.
trainer: ContextVar[Callable[[Any, str], str] | None] = ContextVar("crewledger_trainer", default=None)

_REVIEW = "Say what to change in this answer, or send empty feedback to accept it."
_TRAIN = "Say how the agent could do better, or send empty feedback if its answer is good."
# CrewAI fails a whole training over one empty feedback.
_PRAISE = "This answer is good. Keep it as it is."


def install() -> None:
    for name in ("_prompt_input", "_get_output_string", "_handle_training_feedback", "_handle_training_feedback_async"):
        getattr(SyncHumanInputProvider, name)
    for name in ("_invoke_loop", "_ainvoke_loop", "_is_training_mode", "_format_feedback_message"):
        getattr(AgentExecutor, name)
    around(SyncHumanInputProvider, ("handle_feedback", "handle_feedback_async"), _review)
    for hook_context in (LLMCallHookContext, ToolCallHookContext):
        around(hook_context, "request_human_input", _ask_for_hook)


def _review(scope: Scope, original: Callable[..., Any], provider: Any, answer: Any, executor: Any) -> Procedure[Any]:
    asynchronous = inspect.iscoroutinefunction(original)
    if executor._is_training_mode():
        feedback = yield from _feedback(scope, provider, answer, executor, _TRAIN)
        improve = provider._handle_training_feedback_async if asynchronous else provider._handle_training_feedback
        return (yield partial(improve, answer, feedback if feedback.strip() else _PRAISE, executor))
    while (feedback := (yield from _feedback(scope, provider, answer, executor, _REVIEW))).strip():
        executor.messages.append(executor._format_feedback_message(feedback))
        answer = yield executor._ainvoke_loop if asynchronous else executor._invoke_loop
    executor.ask_for_human_input = False
    return answer


def _feedback(scope: Scope, provider: Any, answer: Any, executor: Any, message: str) -> Procedure[str]:
    text = provider._get_output_string(answer)
    # A crew that a tool runs is not in training, and would be told to answer again for ever.
    if executor._is_training_mode() and (function := trainer.get()):
        source = partial(function, executor.task, text)
    elif type(provider)._prompt_input is not SyncHumanInputProvider._prompt_input:
        source = partial(provider._prompt_input, executor.crew)
    else:
        return (yield from ask(scope, message, text)) or ""
    given = yield from recorded.call(scope, "callback", "feedback", source, resumable=bool(call_policy_of(source.func)))
    return str(given or "")


def _ask_for_hook(
    scope: Scope, original: Callable[..., Any], context: Any, prompt: str, default_message: str = ""
) -> Procedure[str]:
    return ((yield from ask(scope, prompt)) or "").strip()
