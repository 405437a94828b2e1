"""What comes out of a server: answers of every size, streams, failures and its log."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.sidecar import TOKEN, Sidecar, parse_events
from support.world import script

MIB = 1024 * 1024


@pytest.fixture(scope="module")
def server(world, new_store, tmp_path_factory):
    bounds = {"MAX_EVENTS_PER_RUN": 2, "MAX_EVENT_BYTES": 1024, "MAX_RETAINED_RUNS": 4, "MAX_STATE_BYTES": MIB}
    settings = {"REGISTRY": "support.awkward_crews:crews", "SIDECAR_URL": "the host's", **bounds}
    running = Sidecar(tmp_path_factory.mktemp("outputs"), world.url, **settings, **new_store()).start()
    yield running
    running.kill()


def text_of(events):
    return "".join(event["data"]["content"] for event in events if event["event"] == "chunk")


def test_a_long_answer_streams_whole_in_merged_chunks(server, world, tag):
    events = list(server.stream(tag, {"a": script(tag, words=3000)}))
    assert [text_of(events)] == [events[-1]["data"]["raw"]] == world.answers[tag]
    assert len(events) < 3000
    chunk = next(event["data"] for event in events if event["event"] == "chunk")
    assert {"chunk_type", "task_index", "task_name", "task_id", "agent_role", "agent_id", "tool_call"} <= set(chunk)


def test_a_job_with_a_large_output_is_listed_as_it_is_read(server, tag):
    output = server.run(tag, {"a": script(tag, words=5000)}).json()
    view, [listed] = server.settled(tag), server.http.get("/jobs?limit=1").json()["jobs"]
    assert len(output["raw"]) > 16 * 1024 and view["output"] == output and listed == view | {"output": None}
    assert server.events(tag)[-1]["data"] == output


@pytest.mark.parametrize("crew", ["one", "instance"])
def test_concurrent_streams_do_not_mix(server, world, tag, crew):
    names = [f"{tag}-{number}" for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        streams = pool.map(lambda name: list(server.stream(name, {"a": script(name, words=50)}, crew)), names)
        for name, events in zip(names, streams, strict=True):
            assert [text_of(events)] == world.answers[name]
            assert events[-1]["data"]["token_usage"]["total_tokens"] == 15


def test_a_flow_is_served_like_a_crew(server, world, tag):
    events = list(server.stream(tag, {"tag": tag}, "rounds"))
    answers = [world.answers[f"{tag}-{number}"][0] for number in range(3)]
    output = events[-1]["data"]
    assert (output["raw"], output["token_usage"]["total_tokens"]) == ("|".join(answers), 90)
    assert text_of(events) == "".join(answers)
    state_id = server.settled(tag)["state_id"]
    assert server.http.get(f"/flows/{state_id}").json()["flow_state"]["answers"] == answers


def test_last_event_id_goes_on_after_that_event(server, tag):
    request = {"crew_id": "one", "action_id": tag, "input": {"a": script(tag)}}
    headers = {"Accept": "text/event-stream", "Idempotency-Key": "k", "Last-Event-ID": "1"}
    assert server.http.post("/jobs/stream", json=request, headers=headers).status_code == 404
    events = list(server.stream(tag, request["input"]))
    for reply in (
        server.http.get(f"/jobs/{tag}/events?cursor=0", headers=headers),
        server.http.post("/jobs/stream", json=request, headers=headers),
    ):
        assert reply.text.startswith("id: 2\n") and list(parse_events(reply, cursor=2)) == events[2:]
    for last, status in ((str(len(events) - 1), 200), (str(len(events)), 416), ("x", 422)):
        assert server.http.get(f"/jobs/{tag}/events", headers=headers | {"Last-Event-ID": last}).status_code == status


def test_the_head_of_a_stream_has_no_body(server, tag):
    server.run(tag, {"a": script(tag)}).raise_for_status()
    headers = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nAccept: text/event-stream\r\nConnection: close"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=40) as connection:
        connection.sendall(f"HEAD /jobs/{tag}/events HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        with connection.makefile("rb") as reply:
            head, _, body = reply.read().partition(b"\r\n\r\n")
    assert b"text/event-stream" in head and body == b""


@pytest.mark.slow
def test_a_quiet_stream_is_kept_alive_with_comments(server, world, tag):
    world.hold(f"model:{tag}:0")
    server.submit(tag, {"a": script(tag)})
    with server.http.stream("GET", f"/jobs/{tag}/events", headers={"Accept": "text/event-stream"}) as stream:
        assert ": keep-alive" in stream.iter_lines()
    world.release(f"model:{tag}:0")


@pytest.mark.parametrize(("text", "times"), [("x", 4 * MIB), ("\x01", MIB)], ids=["plain", "escaped"])
def test_an_answer_past_the_frame_is_cut_in_the_event_and_whole_in_the_view(server, tag, text, times):
    last = list(server.stream(tag, {"text": text, "times": times}, "repeats"))[-1]
    assert (last["event"], last["data"]["output_truncated"]) == ("completed", True)
    assert last["data"]["raw"].startswith(text) and "total_tokens" in last["data"]["token_usage"]
    assert server.settled(tag)["output"]["raw"] == text * times
    assert server.run(tag, {"text": text, "times": times}, "repeats").json()["raw"] == text * times


def test_the_event_sheds_task_copies_before_it_cuts_the_answer(server, world, tag):
    server.run(tag, {"a": script(tag, words=55_000)}).raise_for_status()
    last = list(server.stream(tag, {"a": script(tag, words=55_000)}))[-1]["data"]
    assert ([last["raw"]], last["tasks_output"]) == (world.answers[tag], []) and "output_truncated" not in last
    assert server.settled(tag)["output"]["tasks_output"][0]["raw"] == last["raw"]


def test_an_answer_past_the_limit_fails_by_name(server, tag):
    reply = server.run(tag, {"text": "x", "times": 4 * MIB + 1}, "repeats")
    assert reply.status_code == 502 and str(4 * MIB) in reply.json()["detail"]


def test_a_result_that_is_not_json_is_made_so(server, tag):
    result = list(server.stream(tag, {}, "not_json"))[-1]["data"]["json_dict"]
    assert (result["nan"], result["half"], result["thing"]) == (None, "\ufffd", "<object>")
    assert json.dumps(result["deep"]).count("[") < 120 and isinstance(result["huge"], str)


@pytest.mark.parametrize(
    ("crew", "given", "error_type"),
    [
        ("broken", {}, "KeyError"),
        ("raises", {"kind": "error"}, "RuntimeError"),
        ("raises", {"kind": "exit"}, "SystemExit"),
        ("stdin", {}, "EOFError"),
    ],
)
def test_a_failure_is_named_in_the_event_and_the_log(server, tag, crew, given, error_type):
    last = list(server.stream(tag, given | {"secret": "flow-secret"}, crew))[-1]
    assert (last["event"], last["data"]["error_type"], last["data"]["uncertain_outcome"]) == (
        "failed",
        error_type,
        False,
    )
    assert server.settled(tag)["error"]["type"] == error_type
    log = (server.folder / "sidecar.log").read_text()
    assert any(tag in line and error_type in line for line in log.splitlines())
    assert "awkward_crews.py" in log and "-secret" not in log + json.dumps(last)


def test_prompts_arguments_and_exception_text_are_only_in_the_timeline(server, tag):
    plan = script(tag, tool="complain", pay="argument-secret", fail=1)
    events = list(server.stream(tag, {"a": plan}, "tools"))
    server.run(f"{tag}-race", {"secret": "race-secret"}, "race")
    view = server.settled(tag)
    for task in (*view["output"]["tasks_output"], *events[-1]["data"]["tasks_output"]):
        assert "messages" not in task
        # The caller's own words, which CrewAI gives back with each task.
        del task["description"], task["summary"], task["name"]
    public = json.dumps([view, events]) + (server.folder / "sidecar.log").read_text()
    for secret in ("argument-secret", "race-secret", "cannot pay", "scripted failure", "Settle accounts"):
        assert secret not in public
    assert "cannot pay argument-secret" in server.http.get(f"/jobs/{tag}/timeline").text
