"""Each operation over HTTP: cancelled, killed part-way, and sharing the server's slots."""

import json
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from support.sidecar import Sidecar, parse_events
from support.world import script

REGISTRY = "support.operation_crews:crews"
JUDGE = "openai/gpt-4o-mini"
OPERATIONS = ("batch_run", "replay", "train", "test", "knowledge_query", "memory_reset")


@pytest.fixture(scope="module")
def server(world, new_store, tmp_path_factory):
    settings = {"REGISTRY": REGISTRY, "MAX_CONCURRENCY": 3, "ALLOWED_EVAL_LLMS": JUDGE}
    running = Sidecar(tmp_path_factory.mktemp("operations"), world.url, **settings, **new_store()).start()
    yield running
    running.kill()


def start_and_hold(server, world, action, operation):
    """Leave a job in the middle of its work: after its payment, if it makes one. Returns its crew and that point."""
    inputs, crew, point, earlier = {"a": script(action, pay=action)}, "one", f"model:{action}:1", 0
    request = {"inputs": [{"a": script(f"{action}-first")}, inputs]}
    if operation == "replay":
        server.run(f"{action}-source", {"a": script(f"{action}-source")}).raise_for_status()
        [task_id] = {e["data"]["task_id"] for e in server.events(f"{action}-source") if e["event"] == "task_started"}
        request = {"task_id": task_id, "inputs": inputs}
    elif operation == "train":
        crew, request = "coached", {"n_iterations": 1, "artifact_name": action, "inputs": inputs}
    elif operation == "test":
        request = {"n_iterations": 1, "eval_llm": JUDGE, "inputs": inputs}
    elif operation == "knowledge_query":
        crew, request, point = "library", {"query": [f"otters gate:{action}"]}, f"effect:{action}"
    elif operation == "memory_reset":
        crew, request, point = "forgetful", {"command_type": "memory"}, "effect:memory-reset"
        earlier = world.count[point]
    world.hold(point)
    server.submit(action, request, crew, operation=operation)
    world.reached(point, earlier + 1, timeout=90)
    if operation == "batch_run":
        with server.http.stream("GET", f"/jobs/{action}/events", headers={"Accept": "text/event-stream"}) as stream:
            next(event for event in parse_events(stream) if event["event"] == "item_completed")
    return crew, point


def waiting(server, action):
    deadline = time.monotonic() + 60
    while (view := server.http.get(f"/jobs/{action}").json())["phase"] != "awaiting_feedback":
        assert view["status"] == "running" and time.monotonic() < deadline, view
        time.sleep(0.02)
    return view["waiting_for"][0]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_cancel_stops_it(server, world, tag, operation):
    crew, point = start_and_hold(server, world, tag, operation)
    while (response := server.cancel(tag, crew)).status_code == 504:
        pass
    calls = {point: count for point, count in list(world.count.items()) if tag in point}
    world.release(point)
    assert (response.json()["status"], server.events(tag)[-1]["event"]) == ("cancelled", "cancelled")
    assert response.json()["uncertain_outcome"] == (operation == "memory_reset")

    server.run(f"{tag}-next", {"a": script("next")}).raise_for_status()
    assert {point: count for point, count in list(world.count.items()) if tag in point} == calls
    assert not (server.folder / "training" / tag).exists()


@pytest.mark.slow
def test_every_operation_and_an_answer_outlive_a_kill(launch, world, tag):
    server = launch(REGISTRY=REGISTRY, MAX_CONCURRENCY=12)
    points = [start_and_hold(server, world, f"{tag}_{operation}", operation)[1] for operation in OPERATIONS]
    server.submit(tag, {"a": script(tag)}, "reviewed")
    question = waiting(server, tag)
    world.hold(f"model:{tag}:0")
    answer = {"request_id": question["request_id"], "feedback": "shorter"}
    server.http.post(f"/jobs/{tag}/feedback", json=answer).raise_for_status()
    server.kill()
    for point in (*points, f"model:{tag}:0"):
        world.release(point)

    server = launch(REGISTRY=REGISTRY)
    views = {operation: server.settled(f"{tag}_{operation}", 120) for operation in OPERATIONS}
    assert {name: (view["status"], view["attempt"]) for name, view in views.items()} == dict.fromkeys(
        OPERATIONS, ("completed", 2)
    )
    assert [world.count[f"effect:{tag}_{operation}"] for operation in OPERATIONS[:4]] == [1, 1, 1, 1]
    assert [views["batch_run"]["output"]["results"][0]["raw"]] == world.answers[f"{tag}_batch_run-first"]
    assert views["train"]["output"]["size"] == (server.folder / "training" / f"{tag}_train").stat().st_size
    assert "Otters" in views["knowledge_query"]["output"]["results"][0]["content"]
    revised = waiting(server, tag)
    assert revised["request_id"] != question["request_id"]
    # The model may also have answered the request that the kill cut off.
    assert revised["output"] == world.answers[tag][-1] != question["output"]


def test_batch_items_and_jobs_share_the_slots(server, world, tag):
    size = 12
    points = [f"model:{tag}-{index}:0" for index in range(size)]
    for point in points:
        world.hold(point)
    try:
        server.submit(tag, {"inputs": [{"a": script(f"{tag}-{i}")} for i in range(size)]}, operation="batch_run")
        for point in points[:3]:
            world.reached(point, timeout=90)
        server.submit(f"{tag}-job", {"a": script(f"{tag}-job")})
        assert [world.count[point] for point in points[:5]] == [1, 1, 1, 0, 0]
        assert server.http.get(f"/jobs/{tag}-job").json()["phase"] == "queued"

        # The job gets a lent slot while the batch still wants them all. Through Temporal it may join the line late.
        world.release(points[1])
        for point in points[2:-2]:
            world.release(point)
            with suppress(TimeoutError):
                world.reached(f"model:{tag}-job:0", timeout=3)
                break
        assert server.settled(f"{tag}-job")["status"] == "completed"
    finally:
        for point in points:
            world.release(point)
    assert server.settled(tag, 90)["output"]["count"] == size
    chunks = [event["data"] for event in server.events(tag) if event["event"] == "chunk"]
    assert "".join(c["content"] for c in chunks if c["item_index"] == 4) == world.answers[f"{tag}-4"][0]


def test_the_server_goes_on_when_a_question_expires(server, tag):
    assert server.run(tag, {}, "impatient").json()["raw"] == "nobody"


def test_context_that_the_registry_set_at_import_reaches_its_jobs(server, tag):
    assert server.run(tag, {}, "configured").json()["raw"] == "kept"


def test_refusals_leave_no_job(server, tag):
    other_model = server.run(tag, {"n_iterations": 1, "eval_llm": "openai/gpt-4o"}, operation="test")
    unknown_task = server.run(tag, {"task_id": "absent"}, operation="replay")
    assert (other_model.status_code, unknown_task.status_code) == (403, 404)
    assert server.http.get(f"/jobs/{tag}").status_code == 404


@pytest.mark.parametrize("remote", [False, True])
def test_the_command_answers_and_leaves_the_job_to_the_server(server, world, tag, remote):
    server.submit(tag, {"a": script(tag)}, "reviewed")
    request_id = waiting(server, tag)["request_id"]
    command = [Path(sys.executable).with_name("crewledger"), "feedback", tag, "", "--json"]
    command += ["--url", server.url] if remote else []
    printed = subprocess.run(command, env=server.env, cwd=server.folder, capture_output=True, check=True).stdout
    assert json.loads(printed)["waiting_for"] == []
    assert server.settled(tag)["output"]["raw"] == world.answers[tag][0]

    answers = ({"request_id": request_id, "feedback": text} for text in ("", "on second thoughts"))
    assert [server.http.post(f"/jobs/{tag}/feedback", json=body).status_code for body in answers] == [200, 409]


def test_the_reference_page_lists_every_route(server):
    page = (Path(__file__).parents[3] / "docs/reference/api.md").read_text()
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [f"`{method.upper()} {path}`" for path, methods in paths.items() for method in methods]
    assert [route for route in routes if route not in page and not re.search(" /runs| /console/", route)] == []
