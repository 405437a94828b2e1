"""The queue and schedules of real servers: on one machine, and on nodes with Temporal."""

from contextlib import closing
from datetime import datetime, timedelta, timezone
from itertools import pairwise

import pytest

from crewledger.flows import Client
from crewledger.flows.service.jobs import Jobs
from support.cluster import Cluster, Node
from support.sidecar import TOKEN
from support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(params=["one machine", pytest.param("cluster", marks=pytest.mark.cluster)])
def start(request, world, tmp_path):
    """Starts one server, or in a cluster so many nodes."""
    if request.param == "cluster":
        url = request.getfixturevalue("postgres").new_database()
        cluster = Cluster(tmp_path, world.url, url, request.getfixturevalue("temporal").address)
        yield cluster.start
        cluster.close()
    else:
        nodes = []
        yield lambda _, **settings: nodes.append(Node(tmp_path, world.url, **settings).start()) or nodes
        nodes[0].kill()


def jobs_of(node):
    url = node.env.get("AIP_CREWAI_DATABASE_URL")
    return Jobs.connect(url) if url else Jobs.open(node.folder / "state")


def arrivals(world, tag):
    return [point.removeprefix(f"effect:{tag}-") for point in list(world.count) if point.startswith(f"effect:{tag}-")]


def test_jobs_go_by_priority_and_then_take_turns(start, world, tag):
    [node] = start(1, REGISTRY="support.queued_crews:crews", MAX_CONCURRENCY=1, ALLOWED_OPERATIONS="run,batch_run")
    later = datetime.now(timezone.utc) + timedelta(seconds=1)
    node.enqueue(f"{tag}_later", {}, "plain", start_at=later.isoformat(), priority=-1).raise_for_status()
    world.hold(f"effect:{tag}-first")
    jobs = {"first": {}} | {f"big{n}": {"concurrency_key": "big"} for n in range(3)}
    jobs |= {"small": {"concurrency_key": "small"}, "urgent": {"priority": 1, "concurrency_key": "big"}}
    for name, options in jobs.items():
        node.enqueue(f"{tag}-{name}", {}, "plain", **options).raise_for_status()
        world.reached(f"effect:{tag}-first")
    world.release(f"effect:{tag}-first")
    node.settled(f"{tag}-big2")
    assert arrivals(world, tag) == ["first", "urgent", "big0", "small", "big1", "big2"]
    assert datetime.fromisoformat(node.settled(f"{tag}_later")["started_at"].replace("Z", "+00:00")) >= later

    # A job that waits for its rate limit gives up the only slot, and takes it again to go on.
    for number in range(3):
        node.enqueue(f"{tag}-rate{number}", {}, "throttled").raise_for_status()
    world.reached(f"effect:{tag}-rate1")
    assert node.run(f"{tag}-free", {}, "plain").is_success
    assert arrivals(world, tag)[-3:] == ["rate0", "rate1", "free"]
    with closing(jobs_of(node)) as jobs:
        jobs.database.write(lambda transaction: transaction.execute("DELETE FROM model_requests").rowcount)
    assert node.settled(f"{tag}-rate1")["status"] == "completed"
    world.reached(f"effect:{tag}-rate2")

    # So does a batch, which does not spend it on starting all its items.
    batch = {"operation": "batch_run", "concurrency_key": "batch"}
    node.enqueue(f"{tag}-batch", {"inputs": [{}] * 20}, "throttled", **batch).raise_for_status()
    world.reached(f"effect:{tag}-batch")
    assert node.run(f"{tag}-after", {}, "plain").is_success
    assert world.count[f"effect:{tag}-batch"] <= 2


def test_limits_and_a_schedule_hold_across_nodes_or_a_kill(start, world, tag):
    nodes = start(2, REGISTRY="support.queued_crews:scheduled")
    for number, name in enumerate(names := ["a0", "a1", "b0", "c0"]):
        world.hold(f"effect:{tag}-{name}")
        nodes[number % len(nodes)].enqueue(f"{tag}-{name}", {}, "limited", concurrency_key=name[0]).raise_for_status()
        if name in ("a0", "b0"):
            world.reached(f"effect:{tag}-{name}")
    assert nodes[0].run(f"{tag}-free", {}, "plain").is_success
    assert arrivals(world, tag) == ["a0", "b0", "free"]

    with Client(nodes[0].url, TOKEN) as client:
        wait_until(lambda: client.schedules()[0].last_run)
        # Nodes race for each time. A single server is killed, and must free the places of its dead jobs.
        if len(nodes) == 1:
            nodes[0].kill()
            nodes[0].start()
        now = datetime.now(timezone.utc)
        for name in names:
            world.release(f"effect:{tag}-{name}")
        assert [nodes[0].settled(f"{tag}-{name}")["status"] for name in names] == ["completed"] * 4
        wait_until(lambda: (run := client.schedules()[0].last_run).scheduled_for > now and run)
        runs = client.list(crew_id="ticks", limit=1000)[::-1]
    times = [run.tags["scheduled_for"] for run in runs]
    assert times == sorted(set(times))
    assert all(earlier.finished_at <= later.created_at for earlier, later in pairwise(runs))
    assert "* * * * * *" in nodes[0].cli("schedules")
