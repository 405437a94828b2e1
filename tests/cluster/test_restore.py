"""A restored dump lacks all that its original did afterwards, so nothing in it may go on by itself."""

import pytest

from crewledger.flows.model.request import Request
from crewledger.flows.service.maintenance.restore import Unfinished
from crewledger.receipts import IncompatibleStore
from support.servers import PASSWORD, query
from support.waiting import wait_until
from support.world import script

pytestmark = pytest.mark.cluster


@pytest.fixture
def original(connect):
    jobs = connect()
    jobs.admit(Request("crew", "job"))
    return jobs


def test_a_node_on_a_restored_dump_repeats_no_effect_unreviewed(cluster, postgres, world, tag):
    [node] = cluster.start(1)
    node.enqueue(gated := f"{tag}-gated", {"name": gated}, "gated").raise_for_status()
    [asked] = wait_until(lambda: node.view(gated)["waiting_for"])
    node.cli("pause")
    node.cli("approve", asked["approval_id"])
    node.enqueue(tag, {"a": script(tag, pay=tag)}).raise_for_status()
    dump = postgres.dump(cluster.url)
    node.cli("unpause")
    assert [node.settled(action)["status"] for action in (tag, gated)] == ["completed"] * 2
    node.kill()

    postgres.restore(cluster.url, dump)
    node.start().cli("unpause")

    for action in (tag, gated):
        held = node.settled(action)
        assert (held["phase"], held["error"]["type"], world.count[f"effect:{action}"]) == (
            "needs_review",
            "Restored",
            1,
        )
    node.http.post(f"/jobs/{gated}/resume").raise_for_status()
    [again] = wait_until(lambda: node.view(gated)["waiting_for"])
    assert again["approval_id"] != asked["approval_id"] and world.count[f"effect:{gated}"] == 1


def test_a_restore_is_reviewed_once_and_leaves_the_original_alone(original, postgres, url, connect):
    postgres.restore(copy := postgres.new_database(), postgres.dump(url))
    assert connect(url=copy).states.get("job").phase == "needs_review"
    connect(url=copy).resume("job")
    query(url, "VACUUM FULL")
    assert [connect(url=place).states.get("job").phase for place in (copy, url)] == ["queued"] * 2


def test_a_process_that_outlives_a_restore_writes_nothing_to_it(original, postgres, url):
    postgres.restore(url, postgres.dump(url))
    for act in (
        original.check,
        lambda: original.claim("job", "owner"),
        lambda: original.ledger.apply_once("pay", {}, pytest.fail),
    ):
        with pytest.raises(IncompatibleStore, match="restart"):
            act()


def test_a_slow_node_does_not_hold_a_job_that_was_reviewed_meanwhile(original):
    slow = Unfinished.of(original)
    Unfinished.of(original).stop_for_review(original, "a dump")
    original.resume("job")
    slow.stop_for_review(original, "a dump")
    assert original.states.get("job").phase == "queued"


def test_a_snapshot_can_be_declared_a_restore(original, url, connect):
    query(url, "DELETE FROM crewledger_state.meta WHERE name = 'place'")
    assert connect().states.get("job").error.type == "Restored"


def test_telling_a_restore_needs_no_superuser(postgres, connect, tag):
    query(postgres.url(), f"CREATE ROLE {tag} LOGIN PASSWORD '{PASSWORD}'")
    url = postgres.new_database(f"OWNER {tag}").replace("//crewledger:", f"//{tag}:")
    connect(url=url).admit(Request("crew", "job"))
    assert connect(url=url).states.get("job").phase == "queued"
