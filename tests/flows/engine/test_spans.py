"""Spans reach a collector on loopback: all of them, as work ends, and in the caller's trace."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from crewledger.flows import read_only
from crewledger.flows.testing import ScriptedModel
from support.shapes.parts import clerk, crew_of, one_step, pays
from support.waiting import wait_until


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Receiver)
        self.spans, self.services, self.open = [], set(), threading.Event()
        self.open.set()

    def named(self, name):
        return wait_until(lambda: [span for span in self.spans if span.name == name])


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.open.wait(60)
        for part in request.resource_spans:
            self.server.services.add(attributes(part.resource)["service.name"])
            self.server.spans += [span for scope in part.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def attributes(holder):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in holder.attributes}


@pytest.fixture
def collector(monkeypatch):
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)
        yield server
        server.shutdown()


@read_only
def look(number):
    return number


def test_spans_follow_the_genai_conventions(collector, open_runtime):
    open_runtime(lambda: crew_of(clerk(ScriptedModel(pays("a"), provider="bedrock")))).start("it")
    (attempt,) = collector.named("run it")
    (crew,), (task,), (agent,) = map(collector.named, ("invoke_workflow crew", "task task 1", "invoke_agent clerk"))
    model, tool = collector.named("chat scripted")[0], collector.named("execute_tool pay")[0]

    parents = [span.parent_span_id for span in (crew, task, agent, model, tool)]
    assert parents == [span.span_id for span in (attempt, crew, task, agent, agent)]
    assert (model.kind, tool.kind, collector.services) == (
        Span.SPAN_KIND_CLIENT,
        Span.SPAN_KIND_INTERNAL,
        {"crewledger"},
    )
    assert {name: value for name, value in attributes(model).items() if name.startswith("gen_ai")} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "aws.bedrock",
        "gen_ai.request.model": "scripted",
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
    }
    assert attributes(tool)["gen_ai.tool.name"] == "pay"


def test_a_span_is_sent_while_its_job_goes_on(collector, open_runtime):
    job = open_runtime(one_step(lambda _: look(1) and len(collector.named("execute_tool look")))).start("it")
    assert job.output["raw"] == "1"


def test_a_burst_loses_no_span_and_does_not_wait_for_the_collector(collector, open_runtime, monkeypatch):
    for name, value in {"MAX_QUEUE_SIZE": "16", "MAX_EXPORT_BATCH_SIZE": "8"}.items():
        monkeypatch.setenv(f"OTEL_BSP_{name}", value)
    collector.open.clear()
    job = open_runtime(one_step(lambda _: sum(map(look, range(100))))).start("it")
    assert (job.status, collector.spans) == ("completed", [])
    collector.open.set()
    collector.named("run it")
    assert len(collector.named("execute_tool look")) == 100


@pytest.mark.parametrize(
    ("settings", "service"),
    [
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=billing"}, "billing"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=billing", "OTEL_SERVICE_NAME": "refunds"}, "refunds"),
        ({"OTEL_TRACES_EXPORTER": "missing, otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "crewledger"),
    ],
)
def test_the_otel_variables_apply(collector, open_runtime, monkeypatch, settings, service):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    open_runtime(one_step(lambda _: 1)).start("it")
    collector.named("run it")
    assert collector.services == {service}


def test_every_attempt_joins_the_callers_trace_on_the_programs_own_provider(open_runtime, monkeypatch):
    monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)
    provider, kept, failures = TracerProvider(), InMemorySpanExporter(), [TimeoutError()]
    provider.add_span_processor(SimpleSpanProcessor(kept))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)

    def work(_):
        if failures:
            raise failures.pop()

    runtime = open_runtime(one_step(work))
    with provider.get_tracer("shop").start_as_current_span("checkout") as caller:
        runtime.start("it", action_id="job")
    assert runtime.resume("job").status == "completed"

    spans = wait_until(lambda: len(found := kept.get_finished_spans()) == 7 and found)
    assert {span.context.trace_id for span in spans} == {caller.get_span_context().trace_id}
    assert [span.parent.span_id for span in spans if span.name == "run it"] == [caller.get_span_context().span_id] * 2
    assert [span.attributes.get("error.type") for span in spans if span.name == "step work"] == ["TimeoutError", None]
