"""Webhooks across SIGKILL, on one machine and between nodes."""

import pytest

from crewledger.flows import Runtime
from support.receiver import SECRET
from support.sidecar import Sidecar
from support.waiting import wait_until
from support.world import script

SETTINGS = {"REGISTRY": "support.operated_crews:crews", "WEBHOOK_SECRET": SECRET, "WEBHOOK_ALLOWED_HOSTS": "127.0.0.1"}


def kill_with_a_webhook_in_flight(server, receiver, tag):
    receiver.held.add("/all")
    server.submit(tag, {}, "question")
    receiver.wait("/all")
    server.cancel(tag, "question").raise_for_status()
    server.kill()
    receiver.held.clear()


def assert_sent_again_in_order(receiver, tag):
    def ours():
        return [each for each in receiver.got["/all"] if each.body["data"]["action_id"] == tag]

    *waiting, _ = wait_until(lambda: ours()[-1].body["type"] == "job.cancelled" and ours())
    assert len(waiting) > 1 and {(each.id, each.body["type"]) for each in waiting} == {(ours()[0].id, "job.waiting")}


@pytest.mark.slow
def test_a_kill_loses_no_webhook_and_a_runtime_s_jobs_are_told_of(launch, receiver, tag):
    from crewai.flow import Flow, start

    class Greeting(Flow):
        @start()
        def greet(self):
            return "hello"

    server = launch(WEBHOOK_URL=f"{receiver.url}/all", **SETTINGS)
    kill_with_a_webhook_in_flight(server, receiver, tag)
    with Runtime({"greeting": Greeting}, server.env.get("AIP_CREWAI_DATABASE_URL", server.folder / "state")) as runtime:
        runtime.start("greeting", action_id="local", callback_url=f"{receiver.url}/own")
    server.start()
    assert_sent_again_in_order(receiver, tag)
    [own] = receiver.wait("/own")
    assert own.body["data"]["output"]["raw"] == "hello"
    wait_until(lambda: own.body in [each.body for each in receiver.got["/all"]])


@pytest.mark.cluster
def test_another_node_sends_what_a_killed_one_had_in_flight(postgres, temporal, world, receiver, tmp_path, tag):
    store = {"DATABASE_URL": postgres.new_database(), "TEMPORAL_ADDRESS": temporal.address}
    nodes = []
    try:
        for name in "ab":
            (folder := tmp_path / name).mkdir()
            nodes.append(Sidecar(folder, world.url, WEBHOOK_URL=f"{receiver.url}/all", **SETTINGS, **store).start())
        kill_with_a_webhook_in_flight(nodes[0], receiver, tag)
        assert_sent_again_in_order(receiver, tag)
        body = {"inputs": {"a": script(tag)}, "taskWebhookUrl": f"{receiver.url}/task"}
        nodes[1].http.post("/crews/one/kickoff", json=body).raise_for_status()
        assert receiver.wait("/task")[0].body["output"] == world.answers[tag][0]
    finally:
        for node in nodes:
            node.kill()
