"""OpenTelemetry spans for an attempt, made from its journal. They carry names, ids and counts, and no content."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from opentelemetry import trace

from crewledger.flows.store.records import Record, enclosing

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

    from crewledger.flows.replay.run import Run

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_UNSHOWN = ("answer", "memo")


@contextmanager
def traced(run: Run) -> Iterator[trace.Span]:
    """Spans that the user's code makes inside this block become children of the attempt's."""
    provider, job = _provider(), run.job
    if provider is None:
        yield trace.INVALID_SPAN
        return
    tracer = provider.get_tracer("crewledger")
    attributes: dict[str, str | int] = {
        "crewledger.action_id": job.action_id,
        "crewledger.state_id": job.id,
        "crewledger.crew_id": job.crew_id,
        "crewledger.attempt": job.attempt,
    }
    with tracer.start_as_current_span(
        f"{job.operation} {job.crew_id}", attributes=attributes, record_exception=False, set_status_on_exception=False
    ) as attempt:
        yield attempt
        with run.lock:
            records = [record for record in run.journal.records.values() if record.kind not in _UNSHOWN]
        spans: dict[str, trace.Span] = {}
        for record in sorted(records, key=lambda record: record.key.count("/")):
            if record.attempt == job.attempt:
                parent = next((spans[key] for key in enclosing(record.key) if key in spans), attempt)
                spans[record.key] = _span(tracer, record, parent, attributes)
    if flush := getattr(provider, "force_flush", None):
        # A worker is killed, not asked to exit; and a collector that is down must not hold up the job.
        threading.Thread(target=flush, name="crewledger-spans", daemon=True).start()


def mark_failed(span: trace.Span, error_type: str) -> None:
    span.set_status(trace.StatusCode.ERROR)
    span.set_attribute("error.type", error_type)


def _span(tracer: trace.Tracer, record: Record, parent: trace.Span, shared: dict[str, str | int]) -> trace.Span:
    usage = record.body.get("usage", {})
    own = {
        "gen_ai.request.model": record.name if record.kind == "model" else None,
        "gen_ai.tool.name": record.name if record.kind in ("effect", "read") else None,
        "gen_ai.usage.input_tokens": usage.get("prompt_tokens"),
        "gen_ai.usage.output_tokens": usage.get("completion_tokens"),
        "crewledger.receipt_id": record.body.get("receipt_id"),
    }
    span = tracer.start_span(
        f"{record.kind} {record.name}",
        trace.set_span_in_context(parent),
        attributes=shared | {name: value for name, value in own.items() if value is not None},
        start_time=int(record.started_at * 1e9),
    )
    if error := record.body.get("error"):
        mark_failed(span, error["type"])
    span.end(int(record.finished_at * 1e9) if record.finished_at else None)
    return span


def _provider() -> trace.TracerProvider | None:
    """The user's own provider, else one for the collector that the environment names, else none."""
    if not isinstance(provider := trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return provider
    wanted = any(map(os.environ.get, _ENDPOINTS)) and os.environ.get("OTEL_TRACES_EXPORTER") != "none"
    return _otlp_provider() if wanted else None


@cache
def _otlp_provider() -> TracerProvider:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "crewledger")})
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider
