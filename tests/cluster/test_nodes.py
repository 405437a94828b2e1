"""Healthy nodes: each serves every job."""

import base64
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewledger.flows import Client
from support.cluster import CREWLEDGER, Cluster
from support.servers import PASSWORD
from support.sidecar import TOKEN, parse_events
from support.waiting import wait_until
from support.world import script

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def nodes(world, postgres, temporal, tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("nodes"), world.url, postgres.new_database(), temporal.address)
    try:
        yield cluster.start(3)
    finally:
        cluster.close()


def on_all(nodes, call):
    with ThreadPoolExecutor(len(nodes)) as pool:
        return list(pool.map(call, nodes))


def runs_of(temporal, action):
    listed = json.loads(temporal.command("workflow", "list", "--output", "json").stdout)
    return [run for run in listed if run["execution"]["workflowId"].startswith(f"{action}:")]


def test_an_action_sent_to_all_nodes_at_once_runs_once(nodes, world, tag):
    first, *others = on_all(nodes * 2, lambda node: node.run(tag, {"a": script(tag, pay=tag)}).json())
    assert [first["raw"]] == world.answers[tag] and all(other == first for other in others)
    assert world.count[f"effect:{tag}"] == world.count[f"model:{tag}:0"] == nodes[0].view(tag)["attempt"] == 1


def test_clients_of_different_nodes_share_a_job(nodes, world, tag):
    with Client(nodes[0].url, TOKEN) as first, Client(nodes[1].url, TOKEN) as second:
        inputs = {"a": script(tag, pay=tag, words=3)}
        assert len({each.submit("one", inputs, action_id=tag).state_id for each in (first, second)}) == 1
        events = list(second.events(tag))
        job = first.wait(tag, timeout=60)
        assert [event.sequence for event in events] == list(range(job.event_count))
        assert second.start("one", inputs, action_id=tag) == job == second.get(job.state_id)
        assert second.fork(tag).output["raw"] == events[-1].data["raw"]
    assert world.count[f"effect:{tag}"] == 1


def test_every_node_streams_a_job(nodes, world, tag):
    def follow(node):
        with node.http.stream("GET", f"/jobs/{tag}/events", headers={"Accept": "text/event-stream"}) as response:
            return list(parse_events(response))

    nodes[0].enqueue(tag, {"a": script(tag, wait=0.5, words=20)}).raise_for_status()
    first, *others = on_all(nodes, follow)
    assert first[-1]["event"] == "completed" and others == [first, first]


@pytest.mark.parametrize("index", range(3))
def test_every_node_cancels_a_job(nodes, world, tag, index):
    world.hold(point := f"model:{tag}:0")
    nodes[0].enqueue(tag, {"a": script(tag, pay=tag)}).raise_for_status()
    world.reached(point)
    assert nodes[index].cancel(tag).raise_for_status().json()["status"] == "cancelled"
    world.release(point)
    assert world.count[f"effect:{tag}"] == 0


def test_a_tool_that_hogs_its_worker_keeps_its_claim(nodes, world, tag):
    nodes[0].run(tag, {"name": tag}, "hog").raise_for_status()
    assert nodes[1].view(tag)["attempt"] == world.count[f"effect:{tag}"] == 1


def test_a_flow_finds_its_persisted_state_on_every_node(nodes, tag):
    nodes[0].run(tag, {}, "visits").raise_for_status()
    state = {"id": nodes[0].view(tag)["state_id"]}
    assert [nodes[n % 3].run(f"{tag}-{n}", state, "visits").json()["raw"] for n in range(2, 8)] == list("234567")
    assert nodes[0].view(tag)["output"]["raw"] == "1"


def test_a_job_that_waits_for_a_person_holds_no_workflow_and_any_node_hears_them(nodes, temporal, world, tag):
    def waiting(action, phase):
        wait_until(lambda: nodes[1].view(action)["phase"] == phase)
        wait_until(
            lambda: {run["status"] for run in runs_of(temporal, action)} == {"WORKFLOW_EXECUTION_STATUS_COMPLETED"}
        )
        return nodes[1].view(action)["waiting_for"][0]["request_id"]

    create = [CREWLEDGER, "token", "create", tag, "--role", "approver"]
    token = subprocess.run(create, env=nodes[0].env, capture_output=True, text=True, check=True).stdout.strip()
    nodes[0].enqueue(tag, {"name": tag}, "gated").raise_for_status()
    route = f"/approvals/{waiting(tag, 'awaiting_approval')}"
    [approval] = nodes[1].http.get("/approvals").json()["approvals"]
    verdict = {"json": {"payload_hash": approval["payload_hash"]}, "headers": {"Authorization": f"Bearer {token}"}}
    assert sorted(on_all(nodes, lambda node: node.http.post(f"{route}/approve", **verdict).status_code)) == [
        200,
        409,
        409,
    ]
    assert nodes[2].settled(tag)["status"] == "completed" and world.count[f"effect:{tag}"] == 1

    nodes[0].enqueue(asked := f"{tag}-asked", {"a": script(asked)}, "reviewed").raise_for_status()
    answer = {"request_id": waiting(asked, "awaiting_feedback"), "feedback": ""}
    nodes[2].http.post(f"/jobs/{asked}/feedback", json=answer).raise_for_status()
    assert [nodes[0].settled(asked)["output"]["raw"]] == world.answers[asked]


def test_every_node_gives_the_same_totals_and_serves_the_console(nodes, tag):
    nodes[0].run(tag, {"a": script(tag)}).raise_for_status()
    pages = [node.http.get("/metrics").raise_for_status().text for node in nodes]
    first, *others = [re.findall(r"^crewledger_\w+_total.*", page, re.MULTILINE) for page in pages]
    assert first and others == [first, first]
    assert all(node.http.get("/console", follow_redirects=True).is_success for node in nodes)


def test_the_history_holds_only_ids(nodes, temporal, tag):
    nodes[0].run(tag, {"a": script(tag, pay="confidential")}).raise_for_status()
    # A node that saw the job wait may start a second run, which finds nothing to do.
    runs = wait_until(
        lambda: [run["execution"] for run in runs_of(temporal, tag) if run["status"].endswith("COMPLETED")]
    )
    show = ("workflow", "show", "--output", "json")
    history = "".join(temporal.command(*show, "-w", run["workflowId"], "-r", run["runId"]).stdout for run in runs)
    assert {base64.b64decode(data) for data in re.findall(r'"data":\s*"(.*?)"', history)} == {f'"{tag}"'.encode()}
    assert "confidential" not in history


def test_the_password_reaches_no_log_and_no_tool(nodes, tag):
    environment = nodes[0].run(tag, {}, "environment").json()["raw"]
    assert "WORLD_URL" in environment
    assert not any(PASSWORD in text for text in (environment, *(node.log() for node in nodes)))


def test_a_worker_runs_what_a_draining_node_leaves(cluster, world, tag):
    [node] = cluster.start(1, MAX_CONCURRENCY=1, DRAIN_SECONDS=0)
    world.hold(point := f"model:{tag}:1")
    for action in (tag, f"{tag}-next"):
        node.enqueue(action, {"a": script(action, pay=action)}).raise_for_status()
        world.reached(point)
    node.process.terminate()
    assert node.process.wait(60) == 0
    world.release(point)
    worker = cluster.prepare("worker", BEARER_TOKEN=None, STATE_FILE=None)
    with subprocess.Popen(worker.command, env=worker.env, cwd=worker.folder, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: world.answers[tag] and world.answers[f"{tag}-next"])
        finally:
            process.terminate()
    assert process.returncode == 0
    assert world.count[f"effect:{tag}"] == world.count[f"effect:{tag}-next"] == 1


def test_a_job_waits_for_a_node_that_has_its_crew(cluster, world, tag):
    cluster.start(1, REGISTRY="support.stock_crews:crews")
    [node] = cluster.start(1)
    assert all(node.run(f"{tag}-{n}", {"name": tag}, "idempotent").is_success for n in range(6))


def test_nodes_share_a_database_safely_without_temporal(cluster, world, tag):
    nodes = cluster.start(2, TEMPORAL_ADDRESS=None)
    first, second = on_all(nodes, lambda node: node.run(tag, {"a": script(tag, pay=tag)}).raise_for_status().json())
    assert first == second and world.count[f"effect:{tag}"] == 1
