"""Timers, signals and sessions through a server, and across a kill of it."""

import json

import pytest

from support.sidecar import Sidecar
from support.waiting import wait_until

ASYNC = {"Idempotency-Key": "k", "Prefer": "respond-async"}


@pytest.fixture(scope="module")
def server(world, new_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sleeping")
    running = Sidecar(folder, world.url, REGISTRY="support.sleeping_crews:crews", **new_store()).start()
    yield running
    running.kill()


def start(server, action_id, crew, inputs, **more):
    return server.http.post(
        "/jobs", json={"crew_id": crew, "action_id": action_id, "input": inputs, **more}, headers=ASYNC
    )


def waiting(server, action_id):
    return wait_until(lambda: (job := server.http.get(f"/jobs/{action_id}").json())["phase"] == "waiting" and job)


def send(server, action_id, name, payload, key=None):
    headers = {"Idempotency-Key": key} if key else {}
    return server.http.post(
        f"/jobs/{action_id}/signals/{name}", content=json.dumps(payload), headers=headers
    ).status_code


@pytest.mark.slow
def test_timers_signals_and_sessions_outlive_a_kill(server):
    start(server, "asleep", "sleeper", {"seconds": 2}, timeout_ms=None)
    start(server, "listening", "listener", {"names": ["go", "paid", "paid"]})
    for message in "ab":
        start(server, message, "chat", {"message": message}, session_id="s")
    waiting(server, "listening")
    assert [send(server, "listening", "paid", *each) for each in ((None, "1"), (None, "1"), (7, "1"))] == [
        200,
        200,
        409,
    ]
    server.kill()
    server.start()
    assert [send(server, "listening", *each) for each in (("paid", None, "1"), ("paid", [2]), ("go", "on"))] == [
        200
    ] * 3
    assert server.settled("listening")["output"]["raw"] == "on None [2]"
    assert [send(server, "listening", "paid", None, key) for key in ("1", "3")] == [200, 409]
    assert float(server.settled("asleep")["output"]["raw"]) >= 2
    assert server.run("c", {"message": "c"}, "chat", session_id="s").json()["raw"] == "a+b+c"
    audit = server.http.get("/audit", params={"action_id": "listening"}).json()["entries"]
    assert [entry["action"] for entry in audit].count("signalled") == 3


@pytest.mark.slow
def test_bad_signals_are_refused_and_the_command_line_sends_one(server):
    start(server, "picky", "listener", {"names": ["go"]})
    refused = [
        ("picky", "go", "x" * 300_000),
        ("picky", "a%20b", 1),
        ("picky", "go", float("nan")),
        ("nobody", "go", 1),
    ]
    assert [send(server, *each) for each in refused] == [413, 422, 422, 404]
    server.cli("signal", "picky", "go", '{"a": 1}', "--id", "evt_1", "--url", server.url)
    assert server.settled("picky")["output"]["raw"] == "{'a': 1}"


@pytest.mark.slow
def test_only_an_async_job_may_have_a_long_timeout_or_none(server):
    def timeout_of(action_id, **more):
        start(server, action_id, "sleeper", {"seconds": 3 * 86_400}, **more).raise_for_status()
        state = server.http.get(f"/flows/{waiting(server, action_id)['state_id']}").json()
        assert state["deadline"] is None
        return state["timeout_ms"]

    week = 7 * 86_400_000
    assert [timeout_of("x"), timeout_of("y", timeout_ms=None), timeout_of("z", timeout_ms=week)] == [
        600_000,
        None,
        week,
    ]
    assert server.run("blocking", {"seconds": 0}, "sleeper", timeout_ms=week).status_code == 422
