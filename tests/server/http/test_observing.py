"""Metrics, logs, spans and the OpenAPI document."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from crewledger.server.http.routes import all_routes
from support.sidecar import parse_events
from support.waiting import wait_until
from support.world import script


def scrape(server, crew="one"):
    """Samples by name, followed by the values of their labels other than the crew."""
    families = text_string_to_metric_families(server.http.get("/metrics").raise_for_status().text)
    samples = (sample for family in families for sample in family.samples)
    return {
        " ".join([sample.name.removeprefix("crewledger_"), *sample.labels.values()]): sample.value
        for sample in samples
        if sample.labels.pop("crew", crew) == crew
    }


@pytest.fixture
def collector(monkeypatch):
    """The bodies that an OTLP collector on loopback has received."""
    bodies = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)
        yield bodies
        server.shutdown()


def test_metrics_count_across_workers_and_a_crash(launch, world, tag):
    server = launch(MAX_CONCURRENCY=1)
    world.hold(f"model:{tag}:1")
    server.submit("crashes", {"a": script(tag, pay=tag)})
    world.reached(f"model:{tag}:1")
    server.submit("doubts", {"a": script(f"{tag}-2", pay="x", tool="pay_then_time_out")})
    server.submit("cancelled", {"a": ""})
    server.cancel("cancelled").raise_for_status()
    busy = scrape(server)
    assert (busy["queue_depth"], busy["open_jobs executing"], busy["tokens_spent_total"]) == (1, 1, 15)
    assert busy["queue_age_seconds"] > 0

    server.kill()
    world.release(f"model:{tag}:1")
    server.start()
    assert {server.settled(action)["status"] for action in ("crashes", "doubts")} == {"completed"}

    wanted = {
        "queue_depth": 0,
        "queue_age_seconds": 0,
        "jobs_total completed": 2,
        "jobs_total cancelled": 1,
        "jobs_total failed": 0,
        "recoveries_total resumed": 1,
        "uncertain_effects": 1,
        "tokens_spent_total": 60,
        "tokens_saved_total": 15,
        "queue_wait_seconds_count": 2,
        "job_duration_seconds_bucket +Inf": 3,
    }
    after = scrape(server)
    assert {name: after[name] for name in wanted} == wanted


def test_log_lines_are_json_with_the_action_id(operated, tag):
    operated.run(tag, {"order": tag}, "transfer").raise_for_status()

    def lines():
        text = (operated.folder / "sidecar.log").read_text()
        found = [json.loads(line) for line in text.split("\n")[:-1] if tag in line]
        return found[1:] and found

    users, ours = wait_until(lines)
    assert (users["logger"], users["message"], users["action_id"]) == ("shop", "transferring", tag)
    assert (ours["level"], ours["action_id"], ours["status"]) == ("INFO", tag, "completed")


def test_waiting_for_an_approval_logs_no_error(operated, tag):
    operated.submit(tag, {"order": tag, "cents": 9000}, "transfer")

    def lines():
        return [line for line in (operated.folder / "sidecar.log").read_text().split("\n")[:-1] if tag in line]

    wait_until(lambda: "awaiting_approval" in "".join(lines()))
    assert {json.loads(line)["level"] for line in lines()} == {"INFO"}
    operated.cancel(tag, "transfer").raise_for_status()


@pytest.mark.slow
def test_spans_nest_and_hold_no_content(collector, launch, tag):
    server, caller = launch(), ("4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7")
    server.http.headers["traceparent"] = f"00-{caller[0]}-{caller[1]}-01"
    server.run(tag, {"a": script("secret-prompt", pay="secret-argument", tool="pay_then_time_out")})

    def spans():
        requests = map(ExportTraceServiceRequest.FromString, collector)
        scopes = (scope for request in requests for part in request.resource_spans for scope in part.scope_spans)
        found = {span.name: span for scope in scopes for span in scope.spans}
        return "run one" in found and found

    found = wait_until(spans)
    effect, model = found["execute_tool pay_then_time_out"], found["chat gpt-4o-mini"]
    (agent,) = (span for name, span in found.items() if name.startswith("invoke_agent "))
    assert effect.parent_span_id == model.parent_span_id == agent.span_id
    assert agent.parent_span_id == found["task task 1"].span_id
    assert (found["run one"].trace_id.hex(), found["run one"].parent_span_id.hex()) == caller
    assert {span.trace_id for span in found.values()} == {found["run one"].trace_id}
    attributes = {pair.key: pair.value.string_value for pair in effect.attributes}
    assert (attributes["crewledger.action_id"], attributes["error.type"]) == (tag, "TimeoutError")
    assert not any(text in body for body in collector for text in (b"secret", b"no reply"))


def test_openapi_has_every_route_with_the_model_that_checks_it(operated):
    document = operated.http.get("/openapi.json").json()
    described = {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}
    assert described == {(r.method, r.path) for r in all_routes() if r.roles != "public"}
    start = document["components"]["schemas"]["StartBody"]
    assert (start["required"], start["additionalProperties"]) == (["crew_id", "action_id"], False)


def test_only_the_consoles_files_need_no_token(operated):
    with httpx.Client(base_url=operated.url, trust_env=False) as stranger:
        assert [stranger.get(path).status_code for path in ("/metrics", "/openapi.json")] == [401, 401]
        for path in ("/console", "/console/", "/console/main.js"):
            assert "default-src 'none'" in stranger.get(path).raise_for_status().headers["Content-Security-Policy"]
        assert stranger.get("/console/..%2Fapp.py").status_code == 404


def test_a_stream_that_takes_many_writes_is_whole(operated, world, tag):
    operated.run(tag, {"a": script(tag, words=30_000)}).raise_for_status()
    with operated.http.stream("GET", f"/jobs/{tag}/events", headers={"Accept": "text/event-stream"}) as response:
        chunks = [event["data"]["content"] for event in parse_events(response) if event["event"] == "chunk"]
    assert len(chunks) > 4 and "".join(chunks) == world.answers[tag][0]
