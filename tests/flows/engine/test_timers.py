"""Sleeping in a job's code."""

import asyncio
import time
from datetime import datetime, timedelta, timezone

import pytest
from crewai import Agent, Crew, Task
from crewai.flow.flow import Flow, and_, listen, start
from crewai.tools import tool

from crewledger.flows import InvalidRequest, NoRunInScope, current_job, effect, read_only
from crewledger.flows.testing import ScriptedModel, call
from support.flows import flow_of

DAY = 86_400


@pytest.fixture
def skip(monkeypatch):
    real, skipped = time.time, []
    monkeypatch.setattr(time, "time", lambda: real() + sum(skipped))

    def skip(runtime, seconds):
        skipped.append(seconds)
        return runtime.recover("job")

    return skip


def due_in(job):
    return [
        round(datetime.fromisoformat(w["due_at"][:-1] + "+00:00").timestamp() - time.time(), -3)
        for w in job.waiting_for
    ]


def test_a_sleep_leaves_memory_and_ends_at_the_time_that_its_first_call_fixed(open_runtime, skip, tmp_path):
    def body():
        try:
            current_job().sleep(until=datetime.fromtimestamp(time.time(), timezone.utc) + timedelta(seconds=300_000))
        except Exception:
            (tmp_path / "caught").touch()
        return "woke"

    runtime = open_runtime(flow_of(body))
    job = runtime.start("it", action_id="job")
    assert (job.phase, job.held, job.waiting_for[0]["kind"], due_in(job)) == ("waiting", None, "timer", [300_000])
    assert skip(runtime, 299_000).phase == "waiting"
    assert (skip(runtime, 1001).output["raw"], (tmp_path / "caught").exists()) == ("woke", False)
    assert [(e.kind, e.name, e.status) for e in runtime.inspect("job").timeline][-1] == ("wait", "sleep", "returned")


def test_each_sleep_of_a_loop_is_its_own_and_effects_between_them_happen_once(open_runtime, skip, tmp_path):
    @effect
    def remind(number):
        with (tmp_path / "sent").open("a") as file:
            file.write(str(number))

    def body():
        for number in range(3):
            current_job().sleep(DAY + time.time() % 1)
            remind(number)

    runtime = open_runtime(flow_of(body))
    runtime.start("it", action_id="job")
    for sent, phase in (("0", "waiting"), ("01", "waiting"), ("012", "done")):
        assert (skip(runtime, DAY + 2).phase, (tmp_path / "sent").read_text()) == (phase, sent)


def test_the_shorter_of_two_parallel_sleeps_goes_on_first(open_runtime, skip):
    class Both(Flow):
        @start()
        def long(self):
            current_job().sleep(5000)

        @start()
        async def short(self):
            await asyncio.gather(current_job().sleep_async(3000), current_job().sleep_async(1000))

        @listen(and_(long, short))
        def end(self):
            return "both"

    runtime = open_runtime(Both)
    assert sorted(due_in(runtime.start("it", action_id="job"))) == [1000, 3000, 5000]
    assert sorted(due_in(skip(runtime, 1001))) == [2000, 4000]
    assert due_in(skip(runtime, 2000)) == [2000]
    assert skip(runtime, 2000).output["raw"] == "both"


def test_an_answer_does_not_wait_for_a_sleep_beside_it(open_runtime):
    class Both(Flow):
        @start()
        def nap(self):
            current_job().sleep(DAY)

        @start()
        def question(self):
            self.state["answer"] = self.ask("Refund?")

    runtime = open_runtime(Both)
    assert runtime.start("it", action_id="job").phase == "awaiting_feedback"
    assert runtime.feedback("job", "yes").phase == "waiting"
    assert runtime.inspect("job").state["answer"] == "yes"


@pytest.mark.parametrize("declare", [lambda function: function, read_only, effect])
def test_a_tool_sleeps_inside_an_agents_loop(open_runtime, skip, declare):
    @tool("nap")
    @declare
    def nap() -> str:
        """Take a nap."""
        current_job().sleep(timedelta(days=1))
        return "rested"

    def crew():
        agent = Agent(role="r", goal="g", backstory="b", tools=[nap], llm=ScriptedModel([call("nap"), "done"]))
        return Crew(agents=[agent], tasks=[Task(description="Nap.", expected_output="x", agent=agent)])

    runtime = open_runtime(crew)
    job = runtime.start("it", action_id="job")
    assert (job.phase, bool(job.held), job.uncertain_effects) == ("waiting", declare is effect, [])
    job = skip(runtime, DAY + 1)
    assert (job.status, job.uncertain_effects) == ("completed", [])
    assert [e.result for e in runtime.inspect("job").timeline if e.name == "nap"][-1] == "rested"


def test_a_callback_that_made_contact_sleeps_in_place(open_runtime, skip, tmp_path):
    def note(_):
        with (tmp_path / "chat").open("a") as file:
            file.write("posted")
        current_job().sleep(DAY)

    def crew():
        agent = Agent(role="r", goal="g", backstory="b", llm=ScriptedModel(["done"]))
        return Crew(agents=[agent], tasks=[Task(description="Go.", expected_output="x", agent=agent, callback=note)])

    runtime = open_runtime(crew)
    assert "callback" in runtime.start("it", action_id="job").held
    job = skip(runtime, DAY + 1)
    assert (job.status, job.attempt, (tmp_path / "chat").read_text()) == ("completed", 1, "posted")


def test_a_brief_sleep_needs_no_second_attempt_and_is_not_early(open_runtime):
    def body():
        began = time.time()
        for seconds in (-1, 0, 0.05):
            current_job().sleep(seconds)
        return time.time() - began >= 0.05

    job = open_runtime(flow_of(body)).start("it")
    assert (job.output["raw"], job.attempt) == ("true", 1)


def test_a_job_knows_itself_and_may_keep_its_handle_over_a_sleep(open_runtime, skip):
    class Keeps(Flow):
        @start()
        def first(self):
            self.job = current_job()

        @listen(first)
        def second(self):
            self.job.sleep(DAY)
            return f"{self.job.action_id} {self.job.tags} {self.job.caller[:6]}"

    runtime = open_runtime(Keeps)
    runtime.start("it", action_id="job", tags={"customer": "7"})
    assert skip(runtime, DAY + 1).output["raw"] == "job {'customer': '7'} local:"


def test_bad_durations_and_calls_outside_a_job_are_named(open_runtime):
    def body():
        job = current_job()
        for seconds in (None, "3", True, float("nan"), float("inf"), timedelta.max):
            with pytest.raises(InvalidRequest, match=r"sleep\(\)"):
                job.sleep(seconds)
        with pytest.raises(InvalidRequest, match="time zone"):
            job.sleep(until=datetime(2030, 1, 1))

    assert open_runtime(flow_of(body)).start("it").status == "completed"
    with pytest.raises(NoRunInScope, match="outside a job"):
        current_job()
