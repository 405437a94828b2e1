"""Nodes that die or freeze, and servers that restart. The first node takes its jobs before the second starts."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.freezing import frozen
from support.servers import PASSWORD
from support.waiting import wait_until
from support.world import script

pytestmark = pytest.mark.cluster

PAYERS = ("says-no", "idempotent", "says-yes")


def begin_work(node, world, tag):
    """Leave one job in a model call after a payment, and one of each payer inside its effect."""
    points = [f"model:{tag}:1", *(f"effect:{tag}-{payer}" for payer in PAYERS)]
    for point in points:
        world.hold(point)
    node.enqueue(tag, {"a": script(tag, pay=f"{tag}-1,{tag}-2")}).raise_for_status()
    for payer in PAYERS:
        node.enqueue(f"{tag}-{payer}", {"name": f"{tag}-{payer}"}, payer).raise_for_status()
    for point in points:
        world.reached(point, timeout=90)
    return lambda: [world.release(point) for point in points]


def check_taken_over(node, world, tag):
    view = node.settled(tag, 90)
    assert (view["status"], view["attempt"], view["usage"]["successful_requests"]) == ("completed", 2, 3)
    assert [world.count[f"model:{tag}:{turn}"] for turn in range(3)] == [1, 2, 1]
    assert node.settled(f"{tag}-says-yes", 90)["output"]["raw"] == "found on the statement"
    for payer in ("says-no", "idempotent"):
        view = node.settled(f"{tag}-{payer}", 90)
        assert (view["phase"], view["uncertain_outcome"]) == ("needs_review", True)
    assert [world.count[f"effect:{tag}-{name}"] for name in (1, 2, *PAYERS)] == [1] * 5


def test_the_jobs_of_a_killed_node_go_on_elsewhere(cluster, world, tag):
    [first] = cluster.start(1)
    release = begin_work(first, world, tag)
    [second] = cluster.start(1)
    first.kill()
    release()
    check_taken_over(second, world, tag)

    assert second.http.post(f"/jobs/{tag}-says-no/resume").status_code == 409
    [doubt] = second.view(f"{tag}-says-no")["uncertain_effects"]
    second.http.post(f"/receipts/{doubt['receipt_id']}/resolve", json={"outcome": "not_applied"}).raise_for_status()
    second.http.post(f"/jobs/{tag}-says-no/resume").raise_for_status()
    assert second.settled(f"{tag}-says-no")["status"] == "completed"


def test_a_node_that_restarts_knows_that_its_owners_are_dead(cluster, world, tag):
    [node] = cluster.start(1)
    release = begin_work(node, world, tag)
    node.kill()
    release()
    node.start()
    assert [node.settled(f"{tag}-{payer}", 90)["status"] for payer in PAYERS] == ["completed"] * 3
    assert [world.count[f"effect:{tag}-{payer}"] for payer in PAYERS] == [2, 2, 1]


def test_a_frozen_node_wakes_to_change_nothing(cluster, world, tag):
    [first] = cluster.start(1)
    release = begin_work(first, world, tag)
    [second] = cluster.start(1)
    actions = [tag, *(f"{tag}-{payer}" for payer in PAYERS)]
    with frozen(first.process):
        world.reached(f"model:{tag}:1", times=2, timeout=90)
        # The frozen attempt now holds an answer that asks for the second payment.
        release()
        check_taken_over(second, world, tag)
        assert second.cancel(f"{tag}-says-no", second.view(f"{tag}-says-no")["crew_id"]).status_code == 504
        before = [(second.view(action), second.events(action)) for action in actions]
    [doubt] = second.view(f"{tag}-says-no")["uncertain_effects"]
    wait_until(lambda: second.http.get(f"/receipts/{doubt['receipt_id']}").json()["status"] == "applied")
    # It drains only when its stale attempts have ended.
    first.process.terminate()
    assert first.process.wait(60) == 0
    assert [(second.view(action), second.events(action)) for action in actions] == before
    assert second.cancel(f"{tag}-says-no", second.view(f"{tag}-says-no")["crew_id"]).status_code == 200
    second.http.post(f"/jobs/{tag}-says-no/resume").raise_for_status()
    assert second.settled(f"{tag}-says-no")["status"] == "completed"
    assert [world.count[f"effect:{tag}-{name}"] for name in (1, 2, *PAYERS)] == [1] * 5


@pytest.mark.parametrize(
    ("server", "name", "how"),
    [("postgres", "PostgreSQL", {}), ("temporal", "Temporal", {}), ("temporal", "Temporal", {"forget": True})],
    ids=["postgres", "temporal", "temporal-without-its-history"],
)
def test_a_restart_under_load_loses_nothing_and_repeats_nothing(cluster, world, tag, request, server, name, how):
    nodes, server = cluster.start(2), request.getfixturevalue(server)
    acknowledged, stop = [], threading.Event()

    def send_jobs():
        for number in itertools.takewhile(lambda _: not stop.wait(0.15), range(100)):
            action = f"{tag}-{number}"
            response = nodes[number % 2].enqueue(action, {"a": script(action, pay=action, wait=0.1)})
            assert response.status_code in (202, 503)
            acknowledged.extend([action] if response.is_success else [])

    def health():
        return [
            (response.status_code, response.json()["detail"]) for response in (n.http.get("/health") for n in nodes)
        ]

    world.hold(point := f"effect:{tag}")
    with ThreadPoolExecutor(2) as pool:
        waiting = pool.submit(nodes[0].http.post, **blocking_start(tag))
        world.reached(point, timeout=90)
        load = pool.submit(send_jobs)
        try:
            wait_until(lambda: len(acknowledged) > 8)
            server.crash(**how)
            try:
                world.release(point)
                assert all(status == 503 and name in detail for status, detail in health())
                # Longer than the lease and the heartbeat's timeout.
                stop.wait(8)
            finally:
                server.start()
            wait_until(lambda: health() == [(200, None)] * 2)
        finally:
            stop.set()
        load.result()
        assert waiting.result().status_code == 200
    for action in (tag, *acknowledged):
        view = nodes[1].settled(action, 120)
        assert (view["status"], view["attempt"], world.count[f"effect:{action}"]) == ("completed", 1, 1)
    assert not any(PASSWORD in node.log() for node in nodes)


def blocking_start(action):
    body = {"crew_id": "one", "action_id": action, "input": {"a": script(action, pay=action)}}
    return {"url": "/jobs", "json": body, "headers": {"Idempotency-Key": "k"}, "timeout": 120}


def test_a_job_whose_workflow_was_never_started_still_runs(cluster, temporal, world, tag):
    first, second = cluster.start(2)
    with frozen(second.process):
        temporal.crash()
        try:
            assert first.enqueue(tag, {"a": script(tag, pay=tag)}).status_code == 202
            first.kill()
        finally:
            temporal.start()
    assert second.settled(tag, 90)["status"] == "completed" and world.count[f"effect:{tag}"] == 1
