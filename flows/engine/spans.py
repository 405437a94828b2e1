"""OpenTelemetry spans for an attempt, made from its records as they begin and end.

They follow the GenAI semantic conventions, and carry names, ids and counts, but no content.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from crewledger.flows.engine import span_export
from crewledger.flows.engine.scopes.run import Run
from crewledger.flows.store.records import Record, enclosing

#: For a kind of record, the conventions' operation and the attribute that takes the record's name.
_OPERATIONS = {
    "model": ("chat", "gen_ai.request.model"),
    **dict.fromkeys(("effect", "read"), ("execute_tool", "gen_ai.tool.name")),
    **dict.fromkeys(("agent", "answer"), ("invoke_agent", "gen_ai.agent.name")),
    **dict.fromkeys(("crew", "flow"), ("invoke_workflow", "gen_ai.workflow.name")),
}
_PROVIDERS = {
    **dict.fromkeys(("gemini", "google"), "gcp.gemini"),
    **dict.fromkeys(("bedrock", "aws"), "aws.bedrock"),
    **dict.fromkeys(("azure", "azure_openai"), "azure.ai.openai"),
    "claude": "anthropic",
    "mistral": "mistral_ai",
    "vertex_ai": "gcp.vertex_ai",
    "watsonx": "ibm.watsonx.ai",
    "xai": "x_ai",
}
_USAGE = {
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "cached_prompt_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_creation_tokens": "gen_ai.usage.cache_creation.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
}
_W3C = TraceContextTextMapPropagator()


@contextmanager
def traced(run: Run) -> Iterator[trace.Span]:
    """Spans that the user's code makes inside this block become children of the attempt's."""
    job, own = run.job, span_export.own_provider()
    if (provider := own or span_export.configured_provider()) is None:
        yield trace.INVALID_SPAN
        return
    if job.attempt == 1 and not job.trace_context:
        # A caller in this process. The job keeps its context, so that every attempt joins the same trace.
        _W3C.inject(job.trace_context)
    spans = _Spans(run, provider)
    run.recorder.on_record = spans.follow
    try:
        with trace.use_span(spans.attempt, record_exception=False, set_status_on_exception=False):
            yield spans.attempt
    finally:
        with run.lock:
            run.recorder.on_record = None
        spans.sender.submit(partial(spans.end_all, time.time_ns()), then_flush=True)
        if own:
            # The program may look at its spans, or shut its provider down, as soon as the job returns.
            spans.sender.wait(1)


def mark_failed(span: trace.Span, error_type: str) -> None:
    span.set_status(trace.StatusCode.ERROR)
    span.set_attribute("error.type", error_type)


class _Spans:
    """`follow` runs under the run's lock, and the other methods on the sender's thread."""

    def __init__(self, run: Run, provider: trace.TracerProvider) -> None:
        job = run.job
        self.sender = span_export.sender_for(provider)
        self._records, self._tracer, self._began = run.journal.records, provider.get_tracer("crewledger"), time.time()
        self._shared: dict[str, Any] = {
            "crewledger.action_id": job.action_id,
            "crewledger.state_id": job.id,
            "crewledger.crew_id": job.crew_id,
            "crewledger.attempt": job.attempt,
        }
        caller = _W3C.extract(job.trace_context) if job.trace_context else None
        self.attempt = self._tracer.start_span(f"{job.operation} {job.crew_id}", caller, attributes=self._shared)
        #: The records whose spans have been started, and whether each has been ended.
        self._ended: dict[Record, bool] = {}
        self._open: dict[Record, trace.Span] = {}
        self._parents: dict[Record, trace.SpanContext] = {}

    def follow(self, record: Record) -> None:
        # A step that raised has an error and stays unfinished, so that it is entered again.
        over = record.finished or "error" in record.body
        earlier = over and (record.finished_at or record.started_at) < self._began
        if earlier or self._ended.get(record) or record.status == "superseded" or not self._is_shown(record):
            return
        self._begin(record)
        if over:
            self._ended[record] = True
            usage = record.body.get("usage", {})
            facts: dict[str, Any] = {attribute: usage[name] for name, attribute in _USAGE.items() if name in usage}
            facts |= {"crewledger.receipt_id": record.body["receipt_id"]} if record.body.get("receipt_id") else {}
            error = (record.body.get("error") or {}).get("type")
            self.sender.submit(partial(self._end, record, facts, error, time.time_ns()))

    def end_all(self, moment: int) -> None:
        for span in [*reversed(self._open.values()), self.attempt]:
            span.end(moment)

    def _is_shown(self, record: Record) -> bool:
        outer = self._records.get(record.scope)
        # `Agent.kickoff` and its try at an answer are one invocation.
        return record.kind not in ("memo", "note") and not (record.kind == "answer" and outer and outer.kind == "agent")

    def _begin(self, record: Record) -> None:
        """The crews and tasks around it may have begun in an earlier attempt, and then get their spans now."""
        if record not in self._ended:
            around = filter(None, map(self._records.get, enclosing(record.key)))
            if parent := next(filter(self._is_shown, around), None):
                self._begin(parent)
            self._ended[record] = False
            self.sender.submit(partial(self._start, record, parent))

    def _start(self, record: Record, parent: Record | None) -> None:
        operation, name_attribute = _OPERATIONS.get(record.kind, (record.kind, None))
        attributes = dict(self._shared)
        if name_attribute:
            attributes |= {"gen_ai.operation.name": operation, name_attribute: record.name}
        if provider := record.body.get("provider"):
            attributes["gen_ai.provider.name"] = _PROVIDERS.get(provider, provider)
        context = self._parents.get(parent) if parent else None
        self._open[record] = span = self._tracer.start_span(
            f"{operation} {record.name}",
            trace.set_span_in_context(trace.NonRecordingSpan(context) if context else self.attempt),
            trace.SpanKind.CLIENT if record.kind == "model" else trace.SpanKind.INTERNAL,
            attributes,
            start_time=int(max(record.started_at, self._began) * 1e9),
        )
        self._parents[record] = span.get_span_context()

    def _end(self, record: Record, facts: dict[str, Any], error: str | None, moment: int) -> None:
        if span := self._open.pop(record, None):
            span.set_attributes(facts)
            if error:
                mark_failed(span, error)
            span.end(moment)
