"""Cancel, timeout and a worker's death, on a server with two workers and three slots."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.sidecar import Sidecar
from support.waiting import gone, wait_until
from support.world import script


@pytest.fixture(scope="module")
def server(world, new_store, tmp_path_factory):
    settings = {"REGISTRY": "support.awkward_crews:crews", "WORKERS": 2, "MAX_CONCURRENCY": 3}
    running = Sidecar(tmp_path_factory.mktemp("stopping"), world.url, **settings, **new_store()).start()
    yield running
    running.kill()


@pytest.fixture
def occupy(server, world, tag):
    """Start jobs that stay in a model call until they are let go, which checks that they came to no harm."""
    held = []

    def start(count):
        for _ in range(count):
            held.append(name := f"{tag}-{len(held)}")
            world.hold(f"model:{name}:0")
            server.submit(name, {"a": script(name)})
            world.reached(f"model:{name}:0")

    def let_go():
        for name in held:
            world.release(f"model:{name}:0")
        views = [server.settled(name) for name in held]
        assert [(view["status"], view["attempt"]) for view in views] == [("completed", 1)] * len(held)

    start.let_go = let_go
    yield start
    let_go()


def phase(server, action):
    return server.http.get(f"/jobs/{action}").json().get("phase")


def start_async(server, action, **body):
    body = {"crew_id": "one", "action_id": action, "input": {"a": script(action)}, **body}
    return server.http.post("/jobs", json=body, headers={"Idempotency-Key": "k", "Prefer": "respond-async"})


def stuck_program(server, world, name, **more):
    # On this clock, the time that a new worker takes to start does not count.
    start_async(server, name, crew_id="tools", input={"a": script(name, tool="run_program", pay=name)}, **more)
    world.reached(f"effect:{name}-child")
    return psutil.Process(int((server.folder / f"{name}.pid").read_text()))


def test_a_blocking_caller_whose_job_is_cancelled_gets_409(server, world, tag):
    world.hold(f"model:{tag}:0")
    with ThreadPoolExecutor(1) as pool:
        caller = pool.submit(server.run, tag, {"a": script(tag, pay=tag)})
        world.reached(f"model:{tag}:0")
        body = {"crew_id": "one", "action_id": tag, "reason": "changed my mind"}
        view = server.http.post(f"/runs/{tag}/cancel", json=body).raise_for_status().json()
        assert caller.result().status_code == 409
    assert (view["status"], view["cancel_reason"]) == ("cancelled", "changed my mind")
    assert server.events(tag)[-1]["data"]["uncertain_outcome"] is False


def test_a_tool_that_returns_in_time_gets_its_receipt_and_nothing_follows(server, world, tag):
    world.hold(f"effect:{tag}")
    server.submit(tag, {"a": script(tag, pay=f"{tag},{tag}-next")})
    world.reached(f"effect:{tag}")
    with ThreadPoolExecutor(1) as pool:
        cancel = pool.submit(server.cancel, tag)
        wait_until(lambda: phase(server, tag) == "cancelling")
        assert not cancel.done()
        world.release(f"effect:{tag}")
        view = cancel.result().raise_for_status().json()
    assert (view["status"], view["uncertain_outcome"]) == ("cancelled", False)
    assert world.count[f"model:{tag}:1"] == world.count[f"effect:{tag}-next"] == 0


@pytest.mark.parametrize(
    "kind", ["attached", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("detached", "frozen"))]
)
def test_cancel_kills_a_stuck_tool_and_the_program_it_started(server, world, tag, kind):
    program = stuck_program(server, world, name := f"{tag}-{kind}")
    view = wait_until(lambda: (reply := server.cancel(name, "tools")).status_code != 504 and reply.json())
    assert (view["status"], view["uncertain_outcome"]) == ("cancelled", True)
    assert [effect["name"] for effect in view["uncertain_effects"]] == ["run_program"]
    wait_until(lambda: gone(program))
    assert world.count[f"effect:{name}"] == 0


@pytest.mark.slow
def test_a_timeout_kills_a_stuck_tool(server, world, tag):
    program = stuck_program(server, world, tag, timeout_ms=10_000)
    view = server.settled(tag)
    assert (view["error"]["type"], view["uncertain_outcome"]) == ("TimeoutError", True)
    wait_until(lambda: gone(program))


@pytest.mark.slow
def test_on_a_shared_worker_cancel_is_504_until_the_other_job_has_ended(server, world, tag, occupy):
    occupy(2)
    program = stuck_program(server, world, tag)
    refusal = server.cancel(tag, "tools")
    assert (refusal.status_code, refusal.json()["phase"], gone(program)) == (504, "cancelling", False)
    occupy.let_go()
    assert server.cancel(tag, "tools").raise_for_status().json()["status"] == "cancelled"
    wait_until(lambda: gone(program))


def test_on_a_shared_worker_a_model_call_is_abandoned_at_once(server, world, tag, occupy):
    occupy(2)
    world.hold(f"model:{tag}:0")
    server.submit(tag, {"a": script(tag, pay=tag)})
    world.reached(f"model:{tag}:0")
    assert server.cancel(tag).raise_for_status().json()["status"] == "cancelled"
    world.release(f"model:{tag}:0")
    occupy.let_go()
    assert world.count[f"effect:{tag}"] == 0 and server.events(tag)[-1]["event"] == "cancelled"


def test_the_queue_and_its_two_clocks(server, world, tag, occupy):
    occupy(3)
    patient, cancelled = f"{tag}-patient", f"{tag}-cancelled"
    accepted = start_async(server, patient, timeout_ms=1)
    assert (accepted.status_code, accepted.json()["phase"]) == (202, "queued")
    server.submit(cancelled, {"a": script(cancelled)})
    assert server.cancel(cancelled).json()["status"] == "cancelled"
    late = server.run(tag, {"a": script(tag)}, timeout_ms=300)
    assert (late.status_code, late.json()["uncertain_outcome"]) == (504, False)
    assert server.http.get(accepted.headers["Location"]).json()["phase"] == "queued"
    occupy.let_go()
    view = server.settled(patient)
    assert (view["error"]["type"], view["attempt"]) == ("TimeoutError", 1)
    assert world.count[f"model:{tag}:0"] == world.count[f"model:{cancelled}:0"] == 0


def test_a_workers_death_harms_no_other_workers_job(server, world, tag, occupy):
    occupy(1)
    reply = server.run(tag, {"a": script(tag, tool="crash", pay=tag)}, crew="tools")
    assert (reply.status_code, reply.json()["uncertain_outcome"]) == (502, True)
    assert phase(server, tag) == "needs_review"
    server.run(f"{tag}-after", {"a": script(tag)}).raise_for_status()


def test_a_job_that_outlives_its_caller_finishes(server, world, tag):
    server.submit(tag, {"a": script(tag, pay=tag)})
    assert server.settled(tag)["output"]["raw"] == world.answers[tag][0]
