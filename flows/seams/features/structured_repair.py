"""The repair of malformed structured output, which reaches the provider without going through the model class."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from crewai.utilities.internal_instructor import InternalInstructor

from crewledger.flows.engine.calls.models import ModelCall, Prompt, model_call
from crewledger.flows.engine.calls.rate_limits import RateLimit
from crewledger.flows.engine.matching.prompts import fingerprint
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.model.views import Usage
from crewledger.flows.seams.patching import around
from crewledger.flows.seams.required.model_identity import schema_text
from crewledger.flows.seams.required.model_usage import provider_of
from crewledger.flows.store.record_body import RecordBody
from crewledger.receipts.support.procedure import Procedure


def install() -> None:
    around(InternalInstructor, "to_pydantic", _repair)


def _repair(scope: Scope, original: Callable[..., Any], instructor: Any) -> Procedure[Any]:
    if isinstance(scope, ModelCall):
        return (yield partial(original, instructor))
    usage: dict[str, int] = {}

    def ask() -> Any:
        repaired = original(instructor)
        spent = getattr(getattr(repaired, "_raw_response", None), "usage", None)
        usage.update({name: getattr(spent, name, 0) or 0 for name in Usage.model_fields}, successful_requests=1)
        return repaired

    def on_end(call: ModelCall) -> RecordBody:
        call.usage.update(usage)
        # CrewAI emits no event for a repair, so no Flow counts its tokens.
        return {"reported": {}}

    content, shape = str(instructor.content), instructor.model
    model = str(getattr(instructor.llm, "model", instructor.llm))
    return (
        yield from model_call(
            scope,
            model,
            Prompt(fingerprint([content, schema_text(shape)]), lambda: fingerprint([content, shape.__name__])),
            ask,
            provider=provider_of(instructor.llm),
            agent={},
            rate_limit=RateLimit(scope, model, None),
            on_end=on_end,
            on_replay=lambda _: None,
        )
    )
