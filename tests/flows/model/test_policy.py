import time
from datetime import timedelta

import httpx
import openai
import pytest
from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool

from crewledger.flows import Policy, RegistryError, effect, read_only
from crewledger.flows.engine.failures import classify
from crewledger.flows.testing import ScriptedModel, call
from support.flows import flow_of
from support.ordinary import on_a_background_thread
from support.shapes.crews import mcp_crew
from support.world import script

PRICES = {"local/scripted": {"input": 100_000, "output": 200_000}}


@pytest.fixture
def ran():
    return []


@pytest.fixture
def crew_that(ran):
    @tool("Pay Out")
    def pay(name: str) -> str:
        """Pay someone."""
        ran.append(name)
        return "paid"

    @read_only
    @tool("look")
    def look(name: str) -> str:
        """Look someone up."""
        ran.append(name)
        return "found"

    def factory(*turns, native=True, **task):
        def build():
            llm = ScriptedModel([*turns, "Done."], native=native)
            clerk = Agent(role="clerk", goal="g", backstory="b", llm=llm, tools=[pay, look], allow_delegation=True)
            helper = Agent(
                role="helper", goal="g", backstory="b", llm=ScriptedModel([call("Pay Out", name="x"), "Ok."])
            )
            helper.tools = [pay]
            return Crew(
                agents=[clerk, helper], tasks=[Task(description="Go.", expected_output="t", agent=clerk, **task)]
            )

        return build

    return factory


DELEGATE = call("Delegate work to coworker", task="Pay.", context="None.", coworker="helper")


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    ("turn", "allowed", "denied"),
    [
        (call("Pay Out", name="x"), ["look"], "Pay Out"),
        (call("look", name="x"), ["pay_out"], "look"),
        (DELEGATE, ["Pay Out"], "Delegate work to coworker"),
        (DELEGATE, ["DelegateWorkTool"], "Pay Out"),
    ],
)
def test_a_tool_that_is_not_allowed_stops_the_job_until_it_is(
    open_runtime, crew_that, ran, turn, allowed, denied, native
):
    crew = crew_that(turn, native=native)
    job = open_runtime(crew, allowed_tools=allowed).start("it", action_id="job")
    assert (job.status, job.error.type, job.error.failure_class) == ("failed", "ToolNotAllowed", "permission_denied")
    assert (repr(denied) in job.error.message, job.uncertain_outcome, ran) == (True, False, [])
    assert (open_runtime(crew, allowed_tools=[*allowed, denied]).resume("job").status, ran) == ("completed", ["x"])


@pytest.mark.parametrize("declare", [lambda function: function, effect, read_only])
def test_functions_that_a_provider_calls_are_tools_too(open_runtime, world, tag, ran, declare):
    def ask():
        llm = LLM(model="openai/gpt-4o-mini", base_url=f"{world.url}/v1", api_key="none", max_retries=0)
        return llm.call(
            script(tag, pay="x"), available_functions={"pay": declare(lambda name: ran.append(name) or "ok")}
        )

    assert (open_runtime(flow_of(ask), allowed_tools=[]).start("it", action_id="job").error.type, ran) == (
        "ToolNotAllowed",
        [],
    )
    assert (open_runtime(flow_of(ask), allowed_tools=["pay"]).resume("job").status, ran) == ("completed", ["x"])


@pytest.mark.parametrize(
    ("budget", "too_little", "enough", "ran_first"),
    [("max_model_calls", 2, 4, 2), ("max_tool_calls", 2, 3, 2), ("max_tokens", 20, 60, 1), ("max_cost", 4, 8, 2)],
)
def test_a_budget_is_neither_reset_nor_counted_twice(
    open_runtime, crew_that, ran, budget, too_little, enough, ran_first
):
    crew = crew_that(call("Pay Out", name="a"), call("look", name="b"), call("Pay Out", name="c"))
    runtime = open_runtime(crew, prices=PRICES, **{budget: too_little})
    for job in (runtime.start("it", action_id="job"), runtime.resume("job")):
        assert (job.error.type, job.error.resumable, len(ran)) == ("BudgetExceeded", True, ran_first)
        assert f"{budget}={too_little}" in job.error.message
    job = open_runtime(crew, prices=PRICES, **{budget: enough}).resume("job")
    assert (job.status, ran, job.usage.total_tokens, job.cost) == ("completed", ["a", "b", "c"], 60, 8)


def test_an_mcp_tool_is_allowed_by_the_name_that_its_server_gives_it(open_runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = open_runtime(lambda: mcp_crew("ann"), allowed_tools=[]).start("it", action_id="job")
    assert (job.error.type, (tmp_path / "payments").exists()) == ("ToolNotAllowed", False)
    assert open_runtime(lambda: mcp_crew("ann"), allowed_tools=["pay"]).resume("job").status == "completed"
    assert (tmp_path / "payments").read_text() == "ann\n"


def approve_the_one(runtime):
    [approval] = runtime.approvals()
    return runtime.approve(approval.approval_id, approval.payload_hash)


def test_an_mcp_tool_is_gated_by_the_name_that_its_server_gives_it(open_runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runtime = open_runtime(lambda: mcp_crew("ann"), needs_approval=["pay"], approval_ttl=timedelta(hours=2))
    assert (runtime.start("it").phase, (tmp_path / "payments").exists()) == ("awaiting_approval", False)
    [approval] = runtime.approvals()
    assert approval.payload == {"name": "ann"}
    assert round((approval.expires_at - approval.created_at).total_seconds()) == 7200
    assert (approve_the_one(runtime).status, (tmp_path / "payments").read_text()) == ("completed", "ann\n")


@pytest.mark.parametrize(
    ("turn", "named"),
    [
        (call("Pay Out", name="x"), ["payout"]),
        (call("look", name="x"), ["Look"]),
        (DELEGATE, ["DelegateWorkTool", "pay_out"]),
    ],
)
def test_a_tool_that_the_policy_names_waits_for_approval(open_runtime, crew_that, ran, turn, named):
    runtime = open_runtime(crew_that(turn), needs_approval=named)
    job = runtime.start("it")
    for _ in named:
        assert (job.phase, ran) == ("awaiting_approval", [])
        job = approve_the_one(runtime)
    assert (job.status, ran) == ("completed", ["x"])
    assert runtime.start("other").status == "completed"


@pytest.mark.parametrize("declare", [lambda function: function, read_only, effect(approval=lambda name: False)])
def test_the_policy_gates_a_function_that_a_provider_calls(open_runtime, world, tag, ran, declare):
    def ask():
        llm = LLM(model="openai/gpt-4o-mini", base_url=f"{world.url}/v1", api_key="none", max_retries=0)
        functions = {"pay": declare(lambda name: ran.append(name) or "ok")}
        return llm.call(script(tag, pay="x"), available_functions=functions)

    runtime = open_runtime(flow_of(ask), needs_approval=["pay"])
    assert (runtime.start("it").phase, ran) == ("awaiting_approval", [])
    assert (approve_the_one(runtime).status, ran) == ("completed", ["x"])


def test_the_policy_gates_a_declared_function_and_refuses_a_tool_on_an_unknown_thread(open_runtime, ran):
    def pay() -> None:
        """Pay."""
        ran.append("paid")

    def both():
        effect(pay)()
        on_a_background_thread(tool(pay).run)

    runtime = open_runtime(flow_of(both), needs_approval=[pay])
    assert (runtime.start("it").phase, ran) == ("awaiting_approval", [])
    assert (approve_the_one(runtime).error.type, ran) == ("NoRunInScope", ["paid"])


def test_a_fork_starts_with_the_cost_of_what_it_keeps(open_runtime, crew_that, ran):
    runtime = open_runtime(crew_that(*(call("look", name=name) for name in "abc")), max_cost=4, prices=PRICES)
    for job in (runtime.start("it", action_id="job"), runtime.fork("job")):
        assert (job.error.type, job.cost, ran) == ("BudgetExceeded", 4, ["a", "b"])


def test_a_call_that_is_tried_again_does_not_pass_a_spent_budget(open_runtime):
    def ask():
        # An empty answer is paid for, and counts as a failure.
        return 1 / len(ScriptedModel([""]).call("Well?"))

    runtime = open_runtime(flow_of(ask), max_tokens=10)
    assert runtime.start("it", action_id="job").usage.total_tokens == 15
    job = runtime.resume("job")
    assert (job.error.type, job.usage.total_tokens) == ("BudgetExceeded", 15)


def test_parallel_calls_cannot_share_the_last_of_a_budget(open_runtime, crew_that, ran):
    job = open_runtime(crew_that([call("look", name=str(n)) for n in range(8)]), max_tool_calls=3).start("it")
    assert (job.error.type, len(ran) <= 3) == ("BudgetExceeded", True)


def test_a_model_without_a_price_is_not_called_under_a_cost_budget(open_runtime, crew_that):
    job = open_runtime(crew_that(), max_cost=1, prices={"another": {"input": 1, "output": 1}}).start("it")
    assert (job.error.type, job.usage.total_tokens) == ("UnpricedModel", 0)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"allowed_tools": "pay"}, "allowed_tools"),
        ({"needs_approval": "pay"}, "needs_approval"),
        ({"approval_ttl": 0}, "approval_ttl"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_calls": 1}, "max_calls"),
        ({"max_cost": float("nan"), "prices": PRICES}, "max_cost"),
        ({"prices": {"m": {"input": 1}}}, "prices.m.output"),
    ],
)
def test_a_bad_policy_is_refused_by_name(fields, named):
    with pytest.raises(RegistryError, match=named):
        Policy(**fields)


def provider_error(status, code=None):
    response = httpx.Response(status, request=httpx.Request("POST", "http://127.0.0.1"))
    return openai.APIStatusError("no", response=response, body={"code": code})


@pytest.mark.parametrize(
    ("error", "failure_class"),
    [
        (provider_error(400), "invalid_input"),
        (provider_error(400, "content_filter"), "unacceptable_content"),
        (provider_error(401), "permission_denied"),
        (provider_error(404), "permanent"),
        (provider_error(429), "transient"),
        (provider_error(429, "insufficient_quota"), "permission_denied"),
        (provider_error(503), "transient"),
        (httpx.ReadTimeout("slow"), "transient"),
        (ConnectionRefusedError(), "transient"),
        (KeyError("bug"), "permanent"),
    ],
    ids=str,
)
def test_an_error_has_its_class_however_it_is_wrapped(error, failure_class):
    wrapper = RuntimeError("wrapped")
    wrapper.__cause__ = error
    assert classify(error) == classify(wrapper) == failure_class


def test_crewai_s_own_refusals_have_classes(open_runtime, crew_that):
    crew = crew_that(guardrail=lambda output: (False, "no"), guardrail_max_retries=0)
    assert open_runtime(crew).start("it").error.failure_class == "unacceptable_content"

    def needs_an_input():
        built = crew_that()()
        built.tasks[0].description = "{missing}"
        return built

    error = open_runtime(needs_an_input).start("it", {"other": 1}).error
    assert (error.failure_class, error.resumable) == ("invalid_input", False)


def test_transient_failures_in_a_row_pause_that_crew_for_a_while(open_runtime, monkeypatch):
    outcomes = iter([TimeoutError, None, TimeoutError, TimeoutError])

    def flaky():
        if error := next(outcomes, None):
            raise error

    runtime = open_runtime(flow_of(flaky), pause_after=2, pause_seconds=600)
    jobs = [runtime.start("it") for _ in range(5)]
    assert [job.status for job in jobs] == ["failed", "completed", "failed", "failed", "running"]
    assert (jobs[0].error.failure_class, jobs[0].error.resumable, jobs[4].attempt) == ("transient", True, 0)
    assert runtime.start("other").status == "completed"
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 601)
    assert runtime.resume(jobs[4].action_id).status == "completed"
