"""Undoing, rejecting and resolving through a server. With --cluster, these run on PostgreSQL and Temporal."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.sidecar import Sidecar
from support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(world, new_store, tmp_path_factory):
    settings = {"REGISTRY": "support.undoing_crews:crews", **new_store()}
    running = Sidecar(tmp_path_factory.mktemp("undoing"), world.url, **settings).start()
    try:
        running.approver = running.cli("token", "create", "ann", "--role", "approver").strip()
        yield running
    finally:
        running.kill()


def view(server, action):
    return server.http.get(f"/jobs/{action}").json()


def waiting(server, action):
    server.submit(action, {"tag": action}, crew="order")
    wait_until(lambda: view(server, action)["phase"] == "awaiting_approval")


def reject(server, action, **more):
    headers = {"Authorization": f"Bearer {server.approver}"}
    [approval] = server.http.get("/approvals", params={"action_id": action}, headers=headers).json()["approvals"]
    body = {"payload_hash": approval["payload_hash"], **more}
    return server.http.post(f"/approvals/{approval['approval_id']}/reject", json=body, headers=headers)


def releases(world, action):
    return [world.count[f"effect:{action}-{item}-released"] for item in "ab"]


def test_a_rejection_undoes_the_job_unless_it_lets_it_go_on(server, world, tag):
    for action in (tag, f"{tag}-on"):
        waiting(server, action)
    reject(server, tag).raise_for_status()
    assert reject(server, f"{tag}-on", **{"continue": "yes"}).status_code == 422
    assert reject(server, f"{tag}-on", note="too heavy", **{"continue": True}).json()["continued"]
    assert (server.settled(tag)["phase"], releases(world, tag)) == ("rejected", [1, 1])
    assert (server.settled(f"{tag}-on")["output"]["raw"], releases(world, f"{tag}-on")) == ("kept: too heavy", [0, 0])
    assert server.http.post(f"/jobs/{tag}/resume").status_code == 409


def test_a_cancel_lets_the_effect_in_flight_end_and_undoes_it(server, world, tag):
    world.hold(f"effect:{tag}-b")
    server.submit(tag, {"tag": tag}, crew="order")
    world.reached(f"effect:{tag}-b")
    with ThreadPoolExecutor(1) as pool:
        cancelling = pool.submit(server.cancel, tag, "order")
        wait_until(lambda: view(server, tag)["phase"] == "cancelling")
        world.release(f"effect:{tag}-b")
        assert cancelling.result().status_code == 200
    assert (server.settled(tag)["status"], releases(world, tag)) == ("cancelled", [1, 1])
    assert [event["event"] for event in server.events(tag)].count("cancelled") == 1


def test_a_slow_undo_holds_up_no_cancel_and_a_kill_inside_it_repeats_and_loses_nothing(server, world, tag):
    waiting(server, tag)
    world.hold(f"effect:{tag}-b-released")
    for _ in range(2):
        assert server.cancel(tag, "order").raise_for_status().json()["phase"] == "compensating"
        world.reached(f"effect:{tag}-b-released")
    server.kill()
    world.release(f"effect:{tag}-b-released")
    server.start()
    job = server.settled(tag)
    assert [undo["status"] for undo in job["compensation"]["undos"]] == ["uncertain", "undone"]
    assert (job["status"], job["uncertain_outcome"], releases(world, tag)) == ("cancelled", True, [1, 1])
    server.cli("resolve", job["uncertain_effects"][0]["receipt_id"], "not_applied")
    assert (server.settled(tag)["compensation"]["status"], releases(world, tag)) == ("done", [1, 2])


def test_a_resolution_is_checked_and_corrected_and_a_failed_job_is_given_up(server, world, tag):
    assert server.run(tag, {"tag": tag, "wire": True}, crew="order").status_code == 502
    receipt = f"/receipts/{view(server, tag)['uncertain_effects'][0]['receipt_id']}"
    assert server.http.get(receipt).json()["result_schema"] == {"type": "string"}

    def resolve(result, **more) -> httpx.Response:
        return server.http.post(f"{receipt}/resolve", json={"outcome": "applied", "result": result, **more})

    assert [resolve(448812).status_code, resolve("44").status_code, resolve("448812").status_code] == [422, 200, 409]
    assert resolve("448812", correct=True).json()["resolved_by"] == "bearer-token"
    preview = server.http.get(f"/jobs/{tag}/fork", params={"from_step": "send"}).json()
    assert [repeat["name"] for repeat in preview["repeats"]] == ["wire"]
    assert server.http.post(f"/jobs/{tag}/undo").json()["phase"] == "compensating"
    assert (server.settled(tag)["compensation"]["status"], releases(world, tag)) == ("done", [1, 1])
