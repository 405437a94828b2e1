"""A job that waits in a worker of one node, and is answered on another."""

import pytest

from support.waiting import wait_until

pytestmark = pytest.mark.cluster


def test_any_node_answers_a_held_job_and_outlives_its_holder(cluster, world, tag):
    [holder] = cluster.start(1, REGISTRY="support.unruly_crews:crews")
    asked, gated, cancelled, orphaned = actions = [f"{tag}-{n}" for n in range(4)]
    for action in actions:
        holder.enqueue(action, {"tag": action, "gated": action == gated}, crew="posts").raise_for_status()
    wait_until(lambda: all(holder.view(action)["held"] for action in actions))
    [other] = cluster.start(1, REGISTRY="support.unruly_crews:crews")

    def answer(action):
        body = {"request_id": other.view(action)["waiting_for"][0]["request_id"], "feedback": "yes"}
        other.http.post(f"/jobs/{action}/feedback", json=body).raise_for_status()
        return other.settled(action)

    assert answer(asked)["attempt"] == 1
    [approval] = other.http.get("/approvals").json()["approvals"]
    other.cli("approve", approval["approval_id"], approval["payload_hash"])
    assert (other.settled(gated)["attempt"], world.count[f"effect:{gated}"]) == (1, 1)
    assert other.cancel(cancelled, "posts").json()["status"] == "cancelled"

    holder.kill()
    assert answer(orphaned)["phase"] == "needs_review"
    assert [world.count[f"effect:{action}-post"] for action in actions] == [1] * 4
    other.http.post(f"/jobs/{orphaned}/resume").raise_for_status()
    assert other.settled(orphaned)["output"]["raw"] == "yes"
