"""CrewAI asks the provider how many tokens a text has, and the count decides what goes into the next prompt."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from crewai.llms.base_llm import BaseLLM

from crewledger.flows.engine.calls import recorded
from crewledger.flows.engine.calls.models import ModelCall
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import around_overrides
from crewledger.flows.seams.required.model_identity import prompt_of
from crewledger.receipts.support.procedure import Procedure

_PARAMETERS = ("messages", "tools", "response_model")


def install() -> None:
    around_overrides(BaseLLM, ("get_input_tokens_count",), _count)


def _count(scope: Scope | None, original: Callable[..., Any], llm: Any, /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    body = partial(original, llm, *args, **kwargs)
    if scope is None or scope.unrecorded or isinstance(scope, ModelCall) or _is_estimated(llm):
        return (yield body)
    prompt = prompt_of(llm, dict(zip(_PARAMETERS, args, strict=False)) | kwargs | {"from_agent": True}, {})
    return (yield from recorded.call(scope, "memo", "token count", body, asked=prompt.fingerprint))


def _is_estimated(llm: Any) -> bool:
    """These count characters, which comes out the same in every attempt and is not worth a record."""
    on_compatible_server = getattr(llm, "_on_compatible_server", None)
    scripted = type(llm).get_input_tokens_count.__module__.startswith("crewledger.")
    return scripted or bool(on_compatible_server and on_compatible_server())
