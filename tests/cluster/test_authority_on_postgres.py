from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from crewledger.flows import Runtime, effect
from crewledger.flows.jobs import Jobs
from crewledger.flows.trail import trail
from crewledger.receipts import ApprovalConflict
from support.flows import flow_of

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
        with ThreadPoolExecutor(8) as pool:
            [winner] = filter(None, pool.map(approve, "abcdefgh"))
        runtime.pause()
        assert runtime.resume("job").phase == "queued"
        runtime.unpause()
        assert (runtime.resume("job").phase, paid) == ("needs_review", ["ann"])
        assert [entry.actor for entry in trail(jobs, crews=("it",)).entries if entry.action == "approved"] == [winner]
