import asyncio
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from crewai import LLM, Agent, Crew, Task
from crewai.flow.flow import Flow, listen, start
from crewai.tools import BaseTool, tool
from crewai.tools.base_tool import Tool
from crewai.tools.structured_tool import CrewStructuredTool

from crewledger.flows import Conflict, NoRunInScope, Runtime, effect, read_only, resumable
from crewledger.flows.model.principal import acting_as
from crewledger.flows.service.access.audit_trail import trail
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.maintenance.backup import back_up
from crewledger.flows.testing import happened
from crewledger.receipts import ApprovalConflict, NotApplied, SelfApproval, StoreError
from support.flows import flow_of
from support.waiting import wait_until
from support.world import script


@pytest.fixture
def paid():
    return []


@pytest.fixture
def gated(paid):
    def declare(**options):
        @effect(**{"approval": True, **options})
        def pay(name: str) -> str:
            """Pay someone."""
            paid.append(name)
            return f"paid {name}"

        return pay

    return declare


@pytest.fixture
def payer(paid):
    class Payer(BaseTool):
        name: str = "pay"
        description: str = "Pay someone."

        def _run(self, name: str) -> str:
            paid.append(name)
            return "paid"

    return Payer


@pytest.fixture
def crew_with(world):
    def factory(*tools, **task):
        def build():
            llm = LLM(model="openai/gpt-4o-mini", base_url=f"{world.url}/v1", api_key="none", max_retries=0)
            agent = Agent(role="Clerk", goal="Pay", backstory="Careful.", llm=llm, tools=list(tools))
            return Crew(agents=[agent], tasks=[Task(description="{a}", expected_output="Text", agent=agent, **task)])

        return build

    return factory


def approve(runtime, name=None, **more):
    [approval] = [found for found in runtime.approvals() if name in (None, found.payload.get("name"))]
    return runtime.approve(approval.approval_id, approval.payload_hash, **more)


def test_a_gated_tool_waits_across_a_restart_and_runs_once(open_runtime, crew_with, gated, paid, world, tag):
    crew = crew_with(tool("pay")(gated()))
    job = open_runtime(crew).start("it", {"a": script(tag, pay="ann")}, action_id=tag)
    assert (job.status, job.phase, paid) == ("running", "awaiting_approval", [])
    assert "ann" not in job.model_dump_json()

    runtime = open_runtime(crew)
    assert runtime.resume(tag).phase == "awaiting_approval"
    [approval] = runtime.approvals(tag)
    assert (approval.name, approval.payload) == ("pay", {"name": "ann"})
    assert [entry["request_id"] for entry in job.waiting_for] == [approval.approval_id]
    with pytest.raises(ApprovalConflict, match="payload hash"):
        runtime.approve(approval.approval_id, "0" * 64)

    assert approve(runtime, approver="vera", note="fine").status == "completed"
    assert (paid, world.count[f"model:{tag}:0"]) == (["ann"], 1)
    [spent], [receipt] = runtime.approvals(status="approved"), runtime.inspect(tag).receipts
    assert (spent.approver, spent.note, spent.receipt_id) == ("vera", "fine", receipt.receipt_id)
    assert receipt.approval_id == spent.approval_id
    for decide in (runtime.approve, runtime.reject):
        with pytest.raises(ApprovalConflict, match="is approved"):
            decide(approval.approval_id, approval.payload_hash)


def test_a_rejection_ends_the_job_before_the_model_hears_of_it(open_runtime, crew_with, gated, paid, world, tag):
    runtime = open_runtime(crew_with(tool("pay")(gated())))
    runtime.start("it", {"a": script(tag, pay="ann,bob")}, action_id=tag)
    [approval] = runtime.approvals()
    job = runtime.reject(approval.approval_id, approval.payload_hash)
    assert (job.status, job.phase, job.uncertain_outcome) == ("failed", "rejected", False)
    assert (job.error.failure_class, job.error.resumable) == ("rejected", False)
    with pytest.raises(Conflict, match="rejected"):
        runtime.resume(tag)
    assert (paid, world.count[f"model:{tag}:1"]) == ([], 0)

    assert runtime.fork(tag).phase == "awaiting_approval"
    assert runtime.approvals()[0].approval_id != approval.approval_id


def test_parallel_calls_are_decided_one_by_one(open_runtime, crew_with, gated, paid, tag, monkeypatch):
    monkeypatch.setattr("crewledger.flows.engine.waiter.GATHER_SECONDS", 0)
    together = threading.Barrier(3)
    pay = gated(approval=lambda name: True if paid or runtime.approvals(status="all") else together.wait(30) >= 0)
    runtime = open_runtime(crew_with(tool("pay")(pay)))
    job = runtime.start("it", {"a": script(tag, pay="ann+bob+bob")})
    monkeypatch.undo()
    approved = []
    while job.phase == "awaiting_approval":
        approval = runtime.approvals()[0]
        approved.append(approval.payload["name"])
        job = runtime.approve(approval.approval_id, approval.payload_hash)
        assert all(paid.count(name) <= approved.count(name) for name in paid)
    assert (job.status, sorted(paid), sorted(approved)) == ("completed", ["ann", "bob", "bob"], ["ann", "bob", "bob"])


def test_a_tool_object_from_a_library_is_gated_wherever_it_is_called(open_runtime, crew_with, payer, paid, tag):
    payer = effect(payer(), approval=lambda name: name != "small")
    runtime = open_runtime(crew_with(payer))
    assert runtime.start("it", {"a": script(tag, pay="small,large")}).phase == "awaiting_approval"
    with ThreadPoolExecutor(1) as outside, pytest.raises(NoRunInScope):
        outside.submit(payer.run, name="stray").result()
    assert paid == ["small"]
    assert (approve(runtime).status, paid) == ("completed", ["small", "large"])


def overriding(base):
    class Polite(base):
        def _run(self, name: str) -> str:
            return super()._run(name)

    return Polite


gate = effect(approval=True)
WAYS_ROUND = {
    "a subclass": lambda payer, _: overriding(gate(payer))().run,
    "an object declared again": lambda payer, _: resumable(gate(payer())).run,
    "a class declared again": lambda payer, _: read_only(gate(payer))().run,
    "an object of a gated class declared again": lambda payer, _: effect(gate(payer)(), idempotent=True).run,
    "a function's tool declared again": lambda _, pay: resumable(gate(tool(pay))).run,
    "gating twice": lambda _, pay: gate(gate(tool(pay))).run,
    "a tool's function": lambda _, pay: gate(tool(pay)).func,
    "a conversion": lambda _, pay: Tool.from_langchain(gate(CrewStructuredTool.from_function(pay))).run,
}


@pytest.mark.parametrize("way", WAYS_ROUND)
def test_a_gate_is_not_lost_through(open_runtime, payer, paid, way):
    def pay(name: str) -> None:
        """Pay someone."""
        paid.append(name)

    call = WAYS_ROUND[way](payer, pay)
    runtime = open_runtime(flow_of(lambda: call(name="ann")))
    assert (runtime.start("it").phase, paid) == ("awaiting_approval", [])
    assert (approve(runtime).status, paid) == ("completed", ["ann"])


def test_a_tool_does_not_stand_in_for_a_function_that_shares_its_decorator(open_runtime, payer, paid):
    large = effect(approval=lambda name: name == "large")
    pay = large(lambda name: paid.append(name))

    class Generous(payer):
        def _run(self, name: str) -> None:
            pay("large")

    job = open_runtime(flow_of(lambda: large(Generous()).run(name="small"))).start("it")
    assert (job.phase, paid) == ("awaiting_approval", [])


@pytest.mark.slow
def test_a_gated_tool_object_does_not_run_in_a_process_that_has_had_no_job():
    program = """
from crewledger.flows import effect
from crewai.tools import BaseTool
class Payer(BaseTool):
    def _run(self): print("paid")
effect(Payer(name="pay", description="Pay."), approval=True).run()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ("NoRunInScope" in done.stderr, done.stdout) == (True, "")


def test_what_cannot_be_gated_is_refused():
    with pytest.raises(TypeError, match="no CrewAI tool"):
        gate(flow_of(print))


def test_an_argument_named_cls_is_part_of_what_is_approved(open_runtime):
    book = effect(lambda cls, seat: seat, approval=lambda cls: cls == "first")
    runtime = open_runtime(flow_of(lambda: [book("economy", "30C"), book("first", "1A")]))
    runtime.start("it")
    assert runtime.approvals()[0].payload == {"cls": "first", "seat": "1A"}


def test_a_changed_payload_needs_a_new_approval(open_runtime, gated, paid):
    pay, payee = gated(operation_id="invoice-7"), ["ann"]
    runtime = open_runtime(resumable(flow_of(lambda: pay(payee[0]))))
    assert runtime.start("it").waiting_for[0]["step"] == "work"
    payee[0] = "mallory"
    assert (approve(runtime).phase, paid) == ("awaiting_approval", [])
    assert runtime.approvals()[0].payload == {"name": "mallory"}


def test_an_approval_belongs_to_one_job_and_an_applied_key_needs_none(open_runtime, gated, paid):
    pay = gated(operation_id=lambda name: f"pay:{name}")
    runtime = open_runtime(resumable(flow_of(lambda: pay("ann"))))
    runtime.start("it", action_id="first")
    runtime.pause()
    assert approve(runtime).phase == "queued"
    runtime.unpause()
    assert (runtime.start("it", action_id="second").phase, paid) == ("awaiting_approval", [])
    assert runtime.resume("first").status == "completed"
    assert runtime.start("it", action_id="third").output["raw"] == "paid ann"
    assert (approve(runtime).status, paid) == ("completed", ["ann"])


def test_a_fork_that_redoes_the_effect_asks_again(open_runtime, gated, paid):
    pay = gated()
    runtime = open_runtime(flow_of(lambda: pay("ann")))
    with acting_as("carl"):
        runtime.start("it", action_id="source")
    approve(runtime)
    assert runtime.fork("source").status == "completed"
    with acting_as("fred"):
        assert runtime.fork("source", from_step="work").phase == "awaiting_approval"
    for starter in ("carl", "fred"):
        with pytest.raises(SelfApproval):
            approve(runtime, approver=starter)
    assert paid == ["ann"]


@pytest.mark.parametrize("approved_in_time", [False, True])
def test_expiry_ends_the_job(open_runtime, gated, paid, monkeypatch, approved_in_time):
    pay = gated(approval_ttl=3600)
    runtime = open_runtime(flow_of(lambda: pay("ann")))
    runtime.start("it", action_id="late")
    [approval] = runtime.approvals()
    if approved_in_time:
        runtime.pause()
        approve(runtime)
        runtime.unpause()
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 3601)
    with pytest.raises(ApprovalConflict, match="expired"):
        runtime.approve(approval.approval_id, approval.payload_hash)
    job = runtime.recover("late")
    assert (job.status, job.phase, job.error.type, paid) == ("failed", "rejected", "ApprovalExpired", [])
    assert (len(runtime.approvals(status="expired")), runtime.approvals(status="approved")) == (1, [])


def test_a_backup_holds_no_approval_that_the_original_may_yet_spend(open_runtime, gated, paid, tmp_path):
    pay = gated()
    runtime = open_runtime(flow := flow_of(lambda: pay("ann")))
    runtime.start("it", action_id="job")
    runtime.pause()
    approve(runtime)
    with closing(Jobs.open(tmp_path / "state")) as jobs:
        back_up(jobs, tmp_path / "copy")
    runtime.unpause()
    assert runtime.resume("job").status == "completed"

    with Runtime({"it": flow}, copy := Jobs.open(tmp_path / "copy")) as restored:
        restored.unpause()
        assert (restored.resume("job").phase, paid) == ("awaiting_approval", ["ann"])
        assert [approval.status for approval in restored.approvals(status="all")] == ["pending", "withdrawn"]
        assert "withdrawn" in [entry.action for entry in trail(copy, action_id="job").entries]


def test_a_job_whose_request_is_withdrawn_under_it_asks_anew(open_runtime, gated, tmp_path):
    pay = gated()
    runtime = open_runtime(flow_of(lambda: pay("ann")))
    runtime.start("it", action_id="job")
    # As the slower of two resumes does.
    with closing(Jobs.open(tmp_path / "state")) as jobs:
        jobs.decisions.withdraw_all(jobs.find("job"))
    runtime.recover("job")
    assert approve(runtime).status == "completed"


@pytest.mark.parametrize(("verdict", "phase"), [("approved", "done"), ("rejected", "rejected")])
def test_a_decision_that_never_reached_its_job_is_caught_up_with(open_runtime, gated, tmp_path, verdict, phase):
    pay = gated()
    runtime = open_runtime(flow_of(lambda: pay("ann")))
    runtime.start("it", action_id="job")
    [approval] = runtime.approvals()
    jobs = Jobs.open(tmp_path / "state")
    jobs.ledger.approvals.decide(approval.approval_id, verdict, approver="vera", payload_hash=approval.payload_hash)
    assert runtime.inspect("job").phase == "awaiting_approval"
    assert runtime.recover("job").phase == phase
    assert jobs.ledger.approvals.undelivered() == []
    jobs.close()


def test_cancelling_withdraws_the_request(open_runtime, gated):
    pay = gated()
    runtime = open_runtime(flow_of(lambda: pay("ann")))
    runtime.start("it", action_id="job")
    [approval] = runtime.approvals()
    runtime.cancel("job")
    with pytest.raises(ApprovalConflict, match="withdrawn"):
        runtime.approve(approval.approval_id, approval.payload_hash)
    assert runtime.approvals() == []


def test_a_test_that_raises_asks_for_approval(open_runtime, gated, paid):
    pay = gated(approval=lambda name: 1 / 0)
    assert (open_runtime(flow_of(lambda: pay("ann"))).start("it").phase, paid) == ("awaiting_approval", [])


def test_a_payload_that_cannot_be_shown_stops_the_job(open_runtime, gated, paid):
    pay = gated()
    job = open_runtime(flow_of(lambda: pay(object()))).start("it")
    assert (job.status, job.error.type, paid) == ("failed", "UnstorableValue", [])
    assert job.error.failure_class == "incompatible_state"


def test_code_that_swallows_the_stop_gets_no_further(open_runtime, gated, paid):
    pay, pay_freely = gated(), gated(approval=False)

    def insist():
        try:
            return pay("ann")
        except Exception:
            return pay_freely("ann")

    assert (open_runtime(flow_of(insist)).start("it").phase, paid) == ("awaiting_approval", [])


def test_a_job_cannot_decide_an_approval(open_runtime, gated, paid):
    pay = gated()
    runtime = open_runtime(flow_of(lambda: approve(runtime) if runtime.approvals() else pay("ann")))
    runtime.start("it")
    assert (runtime.start("it").error.type, paid) == ("Conflict", [])


def test_the_tool_does_not_run_when_the_approval_cannot_be_spent(open_runtime, gated, paid, tmp_path):
    pay = gated()
    runtime = open_runtime(flow_of(lambda: pay("ann")))
    runtime.start("it", action_id="job")
    ledger = sqlite3.connect(tmp_path / "state" / "effect-receipts.sqlite3")
    ledger.execute(
        "CREATE TRIGGER broken BEFORE UPDATE OF receipt_id ON approvals BEGIN SELECT no_such_function(); END"
    )
    with pytest.raises(StoreError):
        approve(runtime)
    assert (paid, runtime.inspect("job").receipts) == ([], [])
    ledger.execute("DROP TRIGGER broken")
    ledger.close()
    assert (runtime.resume("job").status, paid) == ("completed", ["ann"])


@pytest.mark.parametrize(("error", "approvals"), [(TimeoutError, 1), (NotApplied, 2)])
def test_one_approval_covers_the_retry_of_a_doubt_but_not_a_new_try(open_runtime, error, approvals):
    tries = []

    @effect(approval=True, idempotent=True)
    def pay():
        tries.append(1)
        if len(tries) == 1:
            raise error

    runtime = open_runtime(flow_of(pay))
    runtime.start("it", action_id="job")
    assert approve(runtime).status == "failed"
    job = runtime.resume("job")
    if error is NotApplied:
        assert len(tries) == 1
        job = approve(runtime)
    assert (job.status, len(tries), len(runtime.approvals(status="approved"))) == ("completed", 2, approvals)


def test_a_guardrail_round_reuses_the_approved_call(open_runtime, crew_with, gated, paid, tag):
    answers = []

    def second_answer_only(output):
        answers.append(output.raw)
        return len(set(answers)) > 1, output.raw

    runtime = open_runtime(crew_with(tool("pay")(gated()), guardrail=second_answer_only))
    runtime.start("it", {"a": script(tag, pay="ann")})
    assert (approve(runtime).status, paid, len(set(answers))) == ("completed", ["ann"], 2)


@pytest.mark.parametrize("safe", [True, False])
def test_a_tool_around_a_gated_effect_is_entered_again_only_if_that_is_safe(
    open_runtime, crew_with, gated, paid, tag, safe
):
    pay, entered = gated(), []

    @tool("pay")
    def outer(name: str) -> str:
        """Pay someone."""
        happened("reserved")
        entered.append(name)
        return pay(name)

    target = crew_with(resumable(outer) if safe else outer)
    with open_runtime(target) as first:
        assert first.start("it", {"a": script(tag, pay="ann")}, action_id=tag).held
    # The job lost its place in memory when that runtime closed.
    runtime = open_runtime(target)
    job = approve(runtime)
    if not safe:
        assert (job.phase, entered, paid) == ("needs_review", ["ann"], [])
        assert "@resumable" in job.error.message
        runtime.resolve(job.uncertain_effects[0].receipt_id, "not_applied")
        job = runtime.resume(tag)
    assert (job.status, paid) == ("completed", ["ann"])


def test_a_step_beside_the_gated_one_finishes_first_and_is_not_run_again(open_runtime, gated, paid):
    pay, pay_freely, entered = gated(), gated(approval=False), []

    class Both(Flow):
        @start()
        def begin(self):
            pass

        @listen(begin)
        def asks(self):
            return pay("ann")

        @listen(begin)
        async def works(self):
            entered.append(1)
            while not await asyncio.to_thread(runtime.approvals):
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.3)
            return pay_freely("bob")

    runtime = open_runtime(Both)
    assert (runtime.start("it").phase, paid) == ("awaiting_approval", ["bob"])
    assert (approve(runtime).status, paid, entered) == ("completed", ["bob", "ann"], [1])


def test_a_rejection_stops_a_step_that_still_runs_beside_the_call(open_runtime, gated, paid):
    pay, look, working = gated(), read_only(lambda: time.sleep(0.02)), threading.Event()

    class Both(Flow):
        @start()
        def asks(self):
            working.wait(30)
            pay("ann")

        @start()
        def works(self):
            working.set()
            for _ in range(1000):
                look()
            gated(approval=False)("bob")

    runtime = open_runtime(Both)
    with ThreadPoolExecutor(1) as pool:
        started = pool.submit(runtime.start, "it")
        [approval] = wait_until(runtime.approvals)
        runtime.reject(approval.approval_id, approval.payload_hash)
        assert (started.result().phase, paid) == ("rejected", [])


@pytest.mark.parametrize("options", [{"approval": "yes"}, {"approval": None}, {"approval_ttl": 0}])
def test_a_bad_declaration_is_refused(options):
    with pytest.raises((TypeError, ValueError), match="approval"):
        effect(**options)
