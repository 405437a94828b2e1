"""Jobs that wait in a worker. With --cluster, these run on PostgreSQL and Temporal."""

import signal

import pytest

from support.sidecar import Sidecar
from support.waiting import wait_until
from support.world import script

REGISTRY = "support.unruly_crews:crews"


@pytest.fixture(scope="module")
def server(world, new_store, tmp_path_factory):
    settings = {"REGISTRY": REGISTRY, "MAX_CONCURRENCY": 1, "MAX_HELD_JOBS": 2, **new_store()}
    running = Sidecar(tmp_path_factory.mktemp("held"), world.url, **settings).start()
    yield running
    running.kill()


def view(server, action):
    return server.http.get(f"/jobs/{action}").json()


def hold(server, action, **more):
    server.submit(action, {"tag": action, **more}, crew="posts")
    wait_until(lambda: view(server, action)["held"])
    return view(server, action)["waiting_for"][0]["request_id"]


def answer(server, action, request_id):
    server.http.post(f"/jobs/{action}/feedback", json={"request_id": request_id, "feedback": "yes"}).raise_for_status()


def test_a_held_job_gives_up_its_slot_and_queues_for_it_again(server, world, tag):
    question = hold(server, tag)
    world.hold(f"effect:{tag}-other")
    server.submit(f"{tag}-other", {"a": script(tag, pay=f"{tag}-other")})
    world.reached(f"effect:{tag}-other")
    answer(server, tag, question)
    with pytest.raises((AssertionError, TimeoutError)):
        world.reached(f"effect:{tag}-after", timeout=0.7)
    world.release(f"effect:{tag}-other")
    job = server.settled(tag)
    assert (job["output"]["raw"], job["attempt"], world.count[f"effect:{tag}-post"]) == ("yes", 1, 1)
    assert [event["sequence"] for event in server.events(tag)] == list(range(job["event_count"]))


def test_a_command_in_another_process_approves_a_held_job(server, world, tag):
    approval_id = hold(server, tag, gated=True)
    payload_hash = server.http.get(f"/approvals/{approval_id}").json()["payload_hash"]
    server.cli("approve", approval_id, "--payload-hash", payload_hash)
    assert (server.settled(tag)["attempt"], world.count[f"effect:{tag}-post"], world.count[f"effect:{tag}"]) == (
        1,
        1,
        1,
    )


def test_a_held_job_can_be_cancelled_and_erased(server, world, tag):
    hold(server, tag)
    assert server.cancel(tag, "posts").json()["status"] == "cancelled"
    server.http.post(f"/jobs/{tag}/erase").raise_for_status()
    assert (view(server, tag)["content_removed"], world.count[f"effect:{tag}-after"]) == ("erased", 0)


def test_past_the_limit_the_oldest_job_leaves_memory(server, world, tag):
    questions = {action: hold(server, action) for action in (f"{tag}-{n}" for n in range(3))}
    wait_until(lambda: view(server, f"{tag}-0")["held"] is None)
    for action, question in questions.items():
        answer(server, action, question)
    assert [server.settled(action)["phase"] for action in questions] == ["needs_review", "done", "done"]
    assert [world.count[f"effect:{action}-post"] for action in questions] == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL"])
def test_a_held_job_still_waits_after_a_restart(launch, world, tag, ending):
    question = hold(server := launch(REGISTRY=REGISTRY), tag)
    if ending == "SIGTERM":
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    else:
        server.kill()
    server = launch(REGISTRY=REGISTRY)
    assert (view(server, tag)["phase"], view(server, tag)["held"]) == ("awaiting_feedback", None)
    answer(server, tag, question)
    job = server.settled(tag)
    assert (job["phase"], world.count[f"effect:{tag}-post"]) == ("needs_review", 1) and "'work'" in job["error"][
        "message"
    ]
    server.http.post(f"/jobs/{tag}/resume").raise_for_status()
    assert server.settled(tag)["output"]["raw"] == "yes"
