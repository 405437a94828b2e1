"""An owner that is taken for gone and is not, and one that must not be taken for gone at all."""

import asyncio
import subprocess
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from crewledger.flows import Runtime
from crewledger.flows.engine.recovery import uncertainty
from crewledger.flows.model.errors import Conflict
from crewledger.flows.model.request import Request
from crewledger.flows.service.jobs import Jobs
from crewledger.receipts.db.postgres import node_identity
from crewledger.receipts.db.postgres.owners import LEASE_SECONDS
from crewledger.receipts.receipt import Intent, Origin
from crewledger.receipts.support.errors import Fenced
from crewledger.receipts.support.procedure import drive
from crewledger.server.cli.commands.maintenance import cancel
from crewledger.server.dispatch.cluster.dispatcher import TemporalDispatcher
from support.freezing import frozen
from support.waiting import wait_until

pytestmark = pytest.mark.cluster


@pytest.fixture
def silent(connect, tmp_path):
    """A job as its attempt holds it, on a node that renews nothing, and that node's store."""
    jobs = connect(tmp_path / "silent", renew_leases=False)
    jobs.admit(Request("crew", "job", {}))
    owner = jobs.database.owners.take()
    job, elsewhere = jobs.claim("job", owner.token), connect().database.owners
    wait_until(lambda: not elsewhere.alive(owner.token))
    yield job, jobs
    owner.end()


def test_an_owner_that_wakes_while_its_journal_is_judged_can_add_nothing_to_it(connect, silent, monkeypatch):
    (job, woken), assess = silent, uncertainty.assess

    def judge(*evidence):
        with pytest.raises(Fenced):
            woken.states.save_attempt(job, "step", [], lambda _: None)
        return assess(*evidence)

    monkeypatch.setattr(uncertainty, "assess", judge)
    assert connect().recover("job", auto_resume=True).phase == "queued"


def test_an_attempt_that_lost_its_job_cannot_say_that_the_next_has_stopped(connect, silent):
    (stale, woken), jobs = silent, connect()
    jobs.recover("job", auto_resume=True)
    owner = jobs.database.owners.take()
    jobs.claim("job", owner.token)
    jobs.request_stop("job", "cancel")
    assert woken.finish_stop("job", cut_off=False, owner=stale.owner).phase == "cancelling"
    assert jobs.finish_stop("job", cut_off=False, owner=owner.token).status == "cancelled"


def test_no_cancel_is_confirmed_while_a_silent_node_may_be_running_a_tool(url, silent):
    job, woken = silent

    def pay():
        yield lambda: wait_until(lambda: elsewhere.ledger.get("pay").status == "uncertain")
        with pytest.raises(Conflict, match="silent node"):
            Runtime({}, elsewhere).cancel("job")
        assert "silent node" in str(CliRunner().invoke(cancel, ["job", "--database-url", url]).exception)

    with closing(Jobs.connect(url)) as elsewhere:
        drive(woken.ledger.apply(Intent("pay", {}, pay, origin=Origin(job.id, "call", job.fence))))
        assert Runtime({}, elsewhere).cancel("job").status == "cancelled"


@pytest.mark.parametrize(
    ("machine", "dead"),
    [(("b", "2"), False), (("a", "2"), True), (("b", "1"), True)],
    ids=["clone", "reboot", "container"],
)
def test_a_clone_of_a_disk_cannot_declare_the_owners_of_its_source_dead(connect, tmp_path, monkeypatch, machine, dead):
    monkeypatch.setattr(node_identity, "machine", lambda: ("a", "1"))
    owner = connect(tmp_path / "node", renew_leases=False).database.owners.take()
    owner.end()
    monkeypatch.setattr(node_identity, "machine", lambda: machine)
    owners = connect(tmp_path / "node", renew_leases=False).database.owners
    owners.renew_leases()
    assert owners.dead(owner.token) is dead


def test_a_forked_child_that_exits_leaves_its_parents_owners_alive(url):
    program = """
import os, sys
from crewledger.receipts import Ledger
owners = Ledger(sys.argv[1]).database.owners
owner = owners.take()
if not (child := os.fork()):
    sys.exit()
os.waitpid(child, 0)
sys.exit(owners.dead(owner.token))
"""
    assert subprocess.run([sys.executable, "-c", program, url], timeout=60).returncode == 0


def test_a_stall_of_the_database_takes_nothing_from_a_live_owner(postgres, connect, tmp_path):
    # This node's renewal is the last to get through after the stall.
    slow, watching = connect(tmp_path / "slow", renew_leases=False).database.owners, connect().database.owners
    owner = slow.take()
    watching.keep_renewing()
    assert watching.alive(owner.token)
    with frozen(psutil.Process(postgres.pid)):
        time.sleep(LEASE_SECONDS + 0.5)
    assert watching.alive(owner.token)
    wait_until(lambda: not watching.alive(owner.token))


def refusal_of_activity(jobs, running):
    settings, supervisor = (
        SimpleNamespace(auto_resume=True, max_concurrency=1),
        SimpleNamespace(crews=["crew"], plans={}),
    )
    dispatcher = TemporalDispatcher(settings, jobs, supervisor, None, None)
    dispatcher.queue.is_open, dispatcher.queue.running = True, dict.fromkeys(running)
    with pytest.raises(ApplicationError) as refusal:
        asyncio.run(asyncio.wait_for(ActivityEnvironment().run(dispatcher._supervise, "job"), 30))
    return refusal.value


def test_a_node_that_is_stuck_in_a_lost_attempt_leaves_the_job_to_another(connect):
    jobs = connect()
    jobs.admit(Request("crew", "job", {}))
    assert "earlier attempt" in str(refusal_of_activity(jobs, ["job"]))


def test_temporal_is_not_told_the_text_of_a_fault(connect, monkeypatch):
    jobs = connect()
    monkeypatch.setattr(jobs.states, "get", lambda _: int("confidential"))
    refusal = refusal_of_activity(jobs, [])
    assert "confidential" not in str(refusal) and refusal.__cause__ is None and refusal.__suppress_context__


def test_a_nodes_folder_is_locked_against_cleaners(tmp_path):
    node = node_identity.NodeIdentity(tmp_path)
    assert subprocess.run(["flock", "--nonblock", tmp_path, "true"]).returncode == 1 and node.identity
