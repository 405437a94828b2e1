import json

import pytest

from crewledger.flows import Client
from support.sidecar import TOKEN
from support.world import script

SETTINGS = {"REGISTRY": "support.parent_crews:crews", "MAX_CONCURRENCY": 1}


def paying(*names):
    return {"of": "one", "inputs": [{"a": script(name, pay=name)} for name in names]}


@pytest.fixture(params=["sqlite", pytest.param("cluster", marks=pytest.mark.cluster)])
def store(request):
    if request.param == "sqlite":
        return {}
    postgres, temporal = map(request.getfixturevalue, ("postgres", "temporal"))
    return {"DATABASE_URL": postgres.new_database(), "TEMPORAL_ADDRESS": temporal.address}


@pytest.mark.slow
def test_children_on_one_slot_outlast_a_kill_nest_and_are_cancelled(launch, store, world, tag):
    server, names = launch(**SETTINGS, **store), [f"{tag}-{number}" for number in range(7)]
    world.hold(f"model:{names[1]}:1")
    Client(server.url, TOKEN).submit("parent", paying(*names[:3]), action_id=tag)
    world.reached(f"model:{names[1]}:1")
    # A cluster takes many seconds to give up on a node, and its own tests show that it does.
    if not store:
        server.kill()
        server = launch(**SETTINGS)
    world.release(f"model:{names[1]}:1")

    with Client(server.url, TOKEN) as client:
        job = client.wait(tag)
        assert json.loads(job.output["raw"]) == [world.answers[name][-1] for name in names[:3]]
        assert len(client.list(parent=tag)) == 3

        # The parent and its children are of one crew and one key, and all wait in place.
        held = [paying(name) | {"announce": f"{name}-held"} for name in names[3:5]]
        job = client.start("parent", {"of": "parent", "inputs": held, "announce": tag}, concurrency_key="acme")
        assert (job.status, job.attempt, job.usage.successful_requests) == ("completed", 1, 4)
        assert {world.count[f"effect:{name}"] for name in (*names[:5], tag, f"{names[3]}-held")} == {1}

        world.hold(f"model:{names[5]}:0")
        job = client.submit("parent", paying(*names[5:]))
        world.reached(f"model:{names[5]}:0")
        client.cancel(job.action_id)
        assert {child.status for child in client.list(parent=job.action_id)} == {"cancelled"}
        world.release(f"model:{names[5]}:0")
