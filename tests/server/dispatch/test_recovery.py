"""A server, or one of its workers, is killed in the middle of a job."""

import time

import psutil
import pytest

from support.sidecar import Sidecar
from support.world import script


def three_payments(tag):
    return {key: script(f"{tag}-{key}", pay=f"{tag}-{key}") for key in "abc"}


def paid(world, tag, keys="abc"):
    return [world.count[f"effect:{tag}-{key}"] for key in keys]


def hold_at(sidecar, world, point, tag, inputs, crew):
    world.hold(point)
    sidecar.submit(tag, inputs, crew=crew)
    world.reached(point)
    return point


@pytest.fixture(scope="module")
def restarted(world, tmp_path_factory):
    """A server that was killed with four jobs on it, each named for where it was, and then started again."""
    sidecar = Sidecar(tmp_path_factory.mktemp("restarted"), world.url, MAX_CONCURRENCY=3).start()
    try:
        points = [
            hold_at(sidecar, world, "model:in-model-b:1", "in-model", three_payments("in-model"), "three"),
            hold_at(sidecar, world, "effect:in-tool-b", "in-tool", three_payments("in-tool"), "three"),
            hold_at(sidecar, world, "model:in-loop-1:1", "in-loop", {"tag": "in-loop"}, "rounds"),
        ]
        sidecar.submit("in-queue", {"a": script("in-queue", pay="in-queue")})
        sidecar.seen = sidecar.events("in-model")
        sidecar.kill()
        for point in points:
            world.release(point)
        yield sidecar.start()
    finally:
        sidecar.kill()


def test_killed_in_a_model_call_repeats_only_that_call(restarted, world):
    view = restarted.settled("in-model", 120)

    assert view["status"] == "completed"
    assert paid(world, "in-model") == [1, 1, 1]
    assert [world.count[f"model:in-model-{key}:{turn}"] for key in "abc" for turn in (0, 1)] == [1, 1, 1, 2, 1, 1]
    assert view["output"]["tasks_output"][0]["raw"] == world.answers["in-model-a"][0]
    assert view["output"]["token_usage"]["total_tokens"] == 90
    events = restarted.events("in-model")
    assert events[: len(restarted.seen)] == restarted.seen
    text = "".join(event["data"]["content"] for event in events if event["event"] == "chunk")
    assert text.count(world.answers["in-model-a"][0]) == 1
    names = [event["event"] for event in events]
    assert [names.count(f"{kind}_{end}") for kind in ("task", "tool") for end in ("started", "completed")] == [3] * 4


def test_killed_in_a_tool_waits_until_its_receipt_is_resolved(restarted, world):
    view, http = restarted.settled("in-tool", 120), restarted.http
    assert (view["status"], view["phase"]) == ("failed", "needs_review")
    assert restarted.events("in-tool")[-1]["data"]["uncertain_outcome"] is True
    [doubt] = view["uncertain_effects"]
    receipt = f"/receipts/{doubt['receipt_id']}"
    [listed] = http.get("/receipts", params={"status": "uncertain"}).json()["receipts"]
    assert listed == http.get(receipt).json()
    assert (listed["name"], listed["payload"]) == ("pay", {"name": "in-tool-b"})
    assert [http.post(f"/jobs/in-tool/{verb}", json={}).status_code for verb in ("resume", "fork")] == [409, 409]
    assert http.post(f"{receipt}/resolve", json={"outcome": "perhaps"}).status_code in (400, 422)

    resolved = http.post(f"{receipt}/resolve", json={"outcome": "applied", "result": "on the statement"}).json()
    assert (resolved["status"], resolved["result"]) == ("applied", "on the statement")
    assert http.post(f"{receipt}/resolve", json={"outcome": "not_applied"}).status_code == 409
    http.post("/jobs/in-tool/resume").raise_for_status()

    assert restarted.settled("in-tool", 120)["status"] == "completed"
    assert paid(world, "in-tool") == [1, 1, 1]
    names = [event["event"] for event in restarted.events("in-tool")]
    assert ("interrupted" in names, "failed" in names) == (True, False)


def test_a_plain_flow_goes_on_by_itself_inside_its_loop(restarted, world):
    view = restarted.settled("in-loop", 120)

    assert view["output"]["raw"].split("|") == [world.answers[f"in-loop-{number}"][-1] for number in range(3)]
    assert paid(world, "in-loop", "012") == [1, 1, 1]
    assert [world.count[f"model:in-loop-{number}:0"] for number in range(3)] == [1, 1, 1]
    assert restarted.http.post("/jobs/in-loop/resume").json() == view


def test_a_queued_job_survives(restarted, world):
    assert restarted.settled("in-queue", 120)["status"] == "completed"
    assert world.count["effect:in-queue"] == 1


def test_a_fork_keeps_the_work_before_its_step(sidecar, world, tag):
    sidecar.run(tag, three_payments(tag), crew="three").raise_for_status()
    asked = {"action_id": f"{tag}-fork", "from_step": "task 3"}
    fork = sidecar.http.post(f"/jobs/{tag}/fork", json=asked).raise_for_status().json()

    assert sidecar.settled(fork["action_id"], 120)["forked_from"] == tag
    assert sidecar.http.post(f"/jobs/{tag}/fork", json=asked).json()["state_id"] == fork["state_id"]
    assert paid(world, tag) == [1, 1, 2]
    assert sidecar.http.post(f"/jobs/{tag}/fork", json={"from_step": "task 9"}).status_code in (400, 422)


@pytest.mark.parametrize("route", ["jobs/unknown/resume", "jobs/unknown/fork", "receipts/unknown/resolve"])
def test_an_unknown_id_is_not_found(sidecar, route):
    body = {"outcome": "applied"} if "resolve" in route else {}

    assert sidecar.http.post(f"/{route}", json=body).status_code == 404


def kill_the_worker(sidecar, world):
    """The one that is waiting for the model."""
    port = int(world.url.rpartition(":")[2])
    for process in sidecar.process.children(recursive=True):
        try:
            if any(each.raddr and each.raddr.port == port for each in process.net_connections()):
                process.kill()
        except psutil.NoSuchProcess:
            continue


@pytest.mark.parametrize("auto_resume", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_job_of_a_killed_worker_goes_on_unless_auto_resume_is_off(launch, world, tag, auto_resume):
    sidecar = launch(AUTO_RESUME=auto_resume)
    point = hold_at(sidecar, world, f"model:{tag}-b:1", tag, three_payments(tag), "three")
    kill_the_worker(sidecar, world)
    world.release(point)
    if not auto_resume:
        view = sidecar.settled(tag, 120)
        assert (view["phase"], view["uncertain_outcome"], paid(world, tag)) == ("needs_review", False, [1, 1, 0])
        sidecar.http.post(f"/jobs/{tag}/resume").raise_for_status()
    view = sidecar.settled(tag, 120)

    assert (view["status"], view["attempt"], paid(world, tag)) == ("completed", 2, [1, 1, 1])


@pytest.mark.parametrize("seconds", [0, pytest.param(125, marks=pytest.mark.slow)])
def test_a_tool_that_blocks_while_other_workers_idle_runs_once(sidecar, world, tag, seconds):
    point, inputs = f"effect:{tag}", {"a": script(tag, pay=tag)}
    world.hold(point)
    sidecar.submit(tag, inputs, timeout_ms=230_000)
    world.reached(point)
    sidecar.run(f"{tag}-other", {"a": script(f"{tag}-other")}).raise_for_status()
    # No signal can stand in for this: the test is that the passing of time changes nothing.
    time.sleep(seconds)
    assert sidecar.http.post(f"/jobs/{tag}/resume").json()["phase"] == "executing"
    assert sidecar.http.post(f"/jobs/{tag}/fork", json={}).status_code == 409
    world.release(point)
    view = sidecar.settled(tag, 120)

    assert (view["status"], view["attempt"], world.count[point]) == ("completed", 1, 1)
