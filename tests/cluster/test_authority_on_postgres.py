from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from crewledger.flows import Runtime, effect
from crewledger.flows.service.access.audit_trail import trail
from crewledger.flows.service.jobs import Jobs
from crewledger.receipts import ApprovalConflict
from support.flows import flow_of
from support.waiting import wait_until

pytestmark = pytest.mark.cluster


def test_tokens_approvals_pauses_and_the_trail(postgres, tmp_path):
    paid = []

    @effect(approval=True)
    def pay(name):
        paid.append(name)
        raise TimeoutError

    def approve(approver):
        with suppress(ApprovalConflict):
            return jobs.decisions.decide(approval.approval_id, "approved", approval.payload_hash, by=approver).approver

    jobs = Jobs.connect(postgres.new_database(), tmp_path)
    with Runtime({"it": flow_of(lambda: pay("ann"))}, jobs) as runtime:
        assert jobs.tokens.holder(jobs.tokens.create("finance", ["approver"], ["it"]).encode()).crews == ("it",)
        runtime.start("it", action_id="job")
        [approval] = jobs.decisions.page(crews=("it",)).approvals
        runtime.pause()
        with ThreadPoolExecutor(8) as pool:
            [winner] = filter(None, pool.map(approve, "abcdefgh"))
        assert runtime.resume("job").phase == "queued"
        runtime.unpause()
        assert (runtime.resume("job").phase, paid) == ("needs_review", ["ann"])
        assert [entry.actor for entry in trail(jobs, crews=("it",)).entries if entry.action == "approved"] == [winner]


def test_a_pause_and_an_approval_hold_across_nodes_and_outlive_one(cluster, world, tag):
    first, second = cluster.start(2)
    approver = {"Authorization": f"Bearer {first.cli('token', 'create', 'finance', '--role', 'approver').strip()}"}
    first.enqueue(tag, {"name": tag}, "gated")
    wait_until(lambda: second.view(tag)["phase"] == "awaiting_approval")
    [approval] = second.http.get("/approvals").json()["approvals"]
    first.http.post("/pause", json={"crew_id": "gated"}).raise_for_status()

    def approve(node):
        path, body = f"/approvals/{approval['approval_id']}/approve", {"payload_hash": approval["payload_hash"]}
        return node.http.post(path, json=body, headers=approver).status_code

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(approve, [first, second] * 3)) == [200] + [409] * 5
    second.enqueue(f"{tag}-free", {"name": f"{tag}-free"}, "idempotent")
    assert second.settled(f"{tag}-free")["status"] == "completed"
    first.kill()
    assert (second.view(tag)["phase"], second.view(tag)["attempt"]) == ("queued", 1)

    second.cli("unpause")
    assert (second.settled(tag, timeout=90)["status"], world.count[f"effect:{tag}"]) == ("completed", 1)
