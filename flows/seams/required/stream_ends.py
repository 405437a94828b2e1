"""CrewAI takes whatever text has come for the answer when a stream is cut or fails. In a job that is an error."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from crewai.events.stream_context import add_stream_sink, reset_stream_sinks
from crewai.events.types.llm_events import LLMCallCompletedEvent, LLMCallType

from crewledger.flows.seams.required.model_usage import is_provider_class


class IncompleteStream(ConnectionError):
    def __init__(self, message: str = "the model's stream ended before its answer did") -> None:
        super().__init__(message)


@dataclass
class StreamEnd:
    #: Whether the call's latest stream has reached its last event. None where its bytes cannot be seen.
    reached: bool | None = None
    lacks_finish_reason: bool = False

    def hear(self, _: Any, event: Any) -> None:
        if isinstance(event, LLMCallCompletedEvent) and stream_end.get(None) is self:
            # The event for a function that the model ran never has one.
            self.lacks_finish_reason = event.call_type != LLMCallType.TOOL_CALL and not event.finish_reason


#: That of the innermost `call`, since a custom model may hand a call on to others, and fall back when one fails.
stream_end: ContextVar[StreamEnd] = ContextVar("crewledger_stream_end")


def asks_for_stream(llm: Any) -> bool:
    return "stream" in vars(llm) and bool(llm._effective_stream())


@contextmanager
def whole_stream(llm: Any, *, structured: bool) -> Iterator[None]:
    """Around one `call` of a model. A custom model is not judged, as it may stop reading once it has enough."""
    end = StreamEnd()
    token, sink = stream_end.set(end), add_stream_sink(end.hear)
    try:
        yield
    finally:
        reset_stream_sinks(sink)
        stream_end.reset(token)
    streams_text = asks_for_stream(llm) and not structured and not vars(llm).get("response_format")
    is_cut = streams_text and end.lacks_finish_reason if end.reached is None else not end.reached
    if is_cut and is_provider_class(llm):
        raise IncompleteStream
