"""A rejection that lets the job go on, and what an approval's view says."""

import time

import pytest
from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool

from crewledger.flows import InvalidRequest, Rejected, effect
from crewledger.flows.engine.calls.gate import MAX_REJECTIONS
from crewledger.flows.model.principal import Principal, local_principal
from crewledger.flows.model.request import Request
from crewledger.flows.service.job_service import JobService
from crewledger.flows.testing import happened
from support.flows import flow_of
from support.world import script


def gated(paid, **options):
    @effect(approval=True, **options)
    def pay(name: str) -> str:
        """Pay someone."""
        paid.append(name)
        return f"paid {name}"

    return pay


def decide(runtime, verb="reject", **more):
    [approval] = runtime.approvals()
    more = {"note": "not her", "continue_": True, **more} if verb == "reject" else more
    return getattr(runtime, verb)(approval.approval_id, approval.payload_hash, **more)


@pytest.mark.parametrize("held", [False, True])
def test_the_call_raises_the_note_and_replays_so(open_runtime, held):
    paid = []
    pay = gated(paid)

    def work():
        if held:
            happened("request")
        try:
            return pay("ann")
        except Rejected as rejection:
            return f"{pay('bob')}, since {rejection.note}; {rejection}"

    runtime = open_runtime(flow_of(work))
    assert bool(runtime.start("it").held) == held
    assert decide(runtime).phase == "awaiting_approval"
    job = decide(runtime, "approve")
    assert (job.output["raw"], paid) == (
        "paid bob, since not her; a person rejected this call of 'pay': not her",
        ["bob"],
    )
    [rejection] = runtime.approvals(status="rejected")
    assert (rejection.continued, rejection.note, job.uncertain_effects) == (True, "not her", [])


@pytest.mark.parametrize("operation_id", [None, "pay:ann"])
@pytest.mark.parametrize("relents", [False, True])
def test_an_equal_call_asks_anew_and_not_for_ever(open_runtime, operation_id, relents):
    paid = []
    pay = gated(paid, operation_id=operation_id)

    def insist():
        for _ in range(50):
            try:
                return pay("ann")
            except Rejected:
                continue
        return "gave up"

    runtime = open_runtime(flow_of(insist))
    runtime.start("it")
    for _ in range(MAX_REJECTIONS - 1):
        assert (decide(runtime).phase, paid) == ("awaiting_approval", [])
    job = decide(runtime, "approve" if relents else "reject")
    assert (job.phase, paid) == (("done", ["ann"]) if relents else ("rejected", []))


def test_an_uncaught_rejection_fails_the_job_for_good(open_runtime):
    log = []
    reserve, pay = effect(lambda: None, compensate=lambda: log.append("release")), gated(log)
    runtime = open_runtime(flow_of(lambda: (reserve(), pay("ann"))))
    runtime.start("it")
    job = decide(runtime)
    assert (job.error.failure_class, log) == ("rejected", ["release"]) and "not her" not in job.model_dump_json()


def test_an_agent_is_told_the_note(open_runtime, world, tag):
    paid = []

    def build():
        llm = LLM(model="openai/gpt-4o-mini", base_url=f"{world.url}/v1", api_key="none", max_retries=0)
        agent = Agent(role="Clerk", goal="Pay", backstory="Careful.", llm=llm, tools=[tool("pay")(gated(paid))])
        return Crew(agents=[agent], tasks=[Task(description="{a}", expected_output="Text", agent=agent)])

    runtime = open_runtime(build)
    runtime.start("it", {"a": script(tag, pay="ann")})
    job = decide(runtime)
    assert (job.status, paid, runtime.approvals()) == ("completed", [], [])
    assert "not her" in world.told[tag]


def test_an_approvals_view_has_its_jobs_deadline_and_what_the_viewer_may_do(open_runtime):
    runtime = open_runtime(flow_of(lambda: gated([])("ann")))
    service = JobService(runtime._jobs)
    ann = Principal(name="ann", roles=("caller", "approver"))
    service.admit(ann, Request("it", "j", {}, "run", timeout_ms=600_000))
    runtime.recover("j")

    def seen_by(who):
        [approval] = service.approvals(who).approvals
        assert approval == service.approval(who, approval.approval_id)
        assert approval.expires_at.timestamp() <= time.time() + 600
        return approval.may_approve, approval.may_reject

    assert seen_by(ann) == (False, True)
    assert seen_by(Principal(name="bob", roles=("approver",))) == (True, True)
    assert seen_by(Principal(name="cy", roles=("operator",))) == (False, False)
    [approval] = runtime.approvals()
    with pytest.raises(InvalidRequest, match="only a rejection"):
        service.decide(local_principal(), approval.approval_id, "approved", approval.payload_hash, continued=True)
    decide(runtime, approver="bob")
    [decided] = runtime.approvals(status="all")
    assert (decided.approver, decided.note, decided.may_reject) == ("bob", "not her", False)
