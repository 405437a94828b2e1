"""Sleeping in a job's code."""

import asyncio
import random
import time
import uuid
from datetime import datetime, timedelta, timezone

import pytest
from crewai import Agent, Crew, Task
from crewai.flow.flow import Flow, and_, listen, start
from crewai.tools import tool

from crewledger.flows import Conflict, InvalidRequest, NoRunInScope, current_job, effect, read_only
from crewledger.flows.testing import ScriptedModel, call
from crewledger.flows.testing.clock import time_ahead
from support.flows import flow_of
from support.waiting import wait_until

DAY = 86_400


@pytest.fixture
def skip():
    skipped = []

    def skip(runtime, seconds):
        skipped.append(seconds)
        return runtime.recover("job")

    with time_ahead(lambda: sum(skipped)):
        yield skip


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


def test_an_answer_is_kept_while_a_timer_beside_it_has_the_job_queued(open_runtime, skip):
    class Both(Flow):
        @start()
        def nap(self):
            current_job().sleep(DAY)

        @start()
        def question(self):
            return self.ask("Refund?")

        @listen(and_(nap, question))
        def end(self):
            return self.method_outputs

    runtime = open_runtime(Both)
    [asked] = [w["request_id"] for w in runtime.start("it", action_id="job").waiting_for if w["kind"] == "feedback"]
    runtime.pause()
    assert skip(runtime, DAY + 1).phase == "queued"
    with pytest.raises(InvalidRequest, match="takes only text"):
        runtime.feedback("job", option="yes", request_id=asked)
    for _ in range(2):
        assert runtime.feedback("job", "yes", request_id=asked).phase == "queued"
    with pytest.raises(Conflict, match="another answer"):
        runtime.feedback("job", "no", request_id=asked)
    runtime.unpause()
    assert "yes" in runtime.wait("job").output["raw"]


def until_a_deadline(_):
    end, rounds = time.time() + 2.5 * DAY, 0
    while time.time() < end:
        rounds += 1
        current_job().sleep(DAY)
    return rounds


def until_a_file_appears(path):
    rounds = 0
    while True:
        found = path.exists()
        if found:
            break
        rounds += 1
        current_job().sleep(DAY)
    return rounds


def timing_itself(_):
    began = datetime.fromtimestamp(time.time(), timezone.utc)
    current_job().sleep(3 * DAY)
    return (datetime.fromtimestamp(time.time(), timezone.utc) - began).days


@pytest.mark.parametrize("code", [until_a_deadline, until_a_file_appears, timing_itself])
def test_code_that_keeps_the_time_or_polls_unrecorded_sleeps_in_place(open_runtime, skip, tmp_path, code):
    runtime = open_runtime(flow_of(lambda: code(tmp_path / "ready")))
    assert code.__name__ in runtime.start("it", action_id="job").held
    skip(runtime, DAY + 1), skip(runtime, DAY + 1)
    (tmp_path / "ready").touch()
    assert skip(runtime, DAY + 1).output["raw"] == "3"


def test_a_recorded_poll_and_a_time_that_only_the_sleep_uses_leave_memory(open_runtime):
    @read_only
    def is_ready():
        return False

    def body():
        while not is_ready():
            tomorrow = datetime.fromtimestamp(time.time() + DAY, timezone.utc)
            current_job().sleep(until=tomorrow)

    job = open_runtime(flow_of(body)).start("it")
    assert (job.phase, job.held) == ("waiting", None)


class Drawing(Flow):
    @start()
    def work(self):
        return DRAWS[self.state["draw"]](current_job())


def named_at_random(job):
    name = f"paid-{uuid.uuid4()}"
    return job.wait_for(name, timeout=DAY / 2)


def mapped_at_random(job):
    return job.map("other", [{"draw": "nap", "number": random.random()}])


def mapped_by_the_clock(job):
    return job.map("other", [{"draw": "nap", "number": time.monotonic()}])


DRAWS = {each.__name__: each for each in (named_at_random, mapped_at_random, mapped_by_the_clock)}
DRAWS["nap"] = lambda job: job.sleep(DAY)


@pytest.mark.parametrize("draw", [name for name in DRAWS if name != "nap"])
def test_a_wait_whose_arguments_would_differ_on_replay_is_made_in_place(open_runtime, draw):
    assert open_runtime(Drawing).start("it", {"draw": draw}).held


def test_a_timeout_of_asyncio_ends_a_wait(open_runtime):
    class Impatient(Flow):
        @start()
        async def work(self):
            try:
                await asyncio.wait_for(current_job().wait_for_async("paid"), 0.5)
            except asyncio.TimeoutError:
                return "gave up"

    runtime = open_runtime(Impatient)
    runtime.start("it", action_id="job")
    assert wait_until(lambda: runtime.get("job").output)["raw"] == "gave up"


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


def test_a_module_that_is_loaded_while_time_is_skipped_gets_the_real_clock_back(tmp_path, monkeypatch):
    (tmp_path / "loaded_late.py").write_text("from time import time as now")
    monkeypatch.syspath_prepend(tmp_path)
    with time_ahead(lambda: DAY):
        module = __import__("loaded_late")
    assert module.now is time.time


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
