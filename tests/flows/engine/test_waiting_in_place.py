"""Jobs that cannot be replayed wait where they are. Each step here writes a file, as it might post to a chat."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from crewai import Agent, Crew, Task
from crewai.flow.flow import Flow, listen, or_, start
from crewai.flow.human_feedback import human_feedback
from crewai.tools import tool

from crewledger.flows import Conflict, Runtime, effect
from crewledger.flows.engine.waiter import Waiter
from crewledger.flows.model.request import Request
from crewledger.flows.service.feedback import give_feedback
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.testing import ScriptedModel, call
from support.flows import flow_of
from support.waiting import wait_until


class Chat:
    def __init__(self, path):
        self._path = path
        path.touch()

    def post(self, text):
        with self._path.open("a") as file:
            file.write(f"{text}\n")

    @property
    def posts(self):
        return self._path.read_text().splitlines()


@pytest.fixture
def chat(tmp_path):
    return Chat(tmp_path / "chat.txt")


@pytest.fixture
def asking(chat):
    class Asking(Flow):
        @start()
        def work(self):
            chat.post("please look")
            try:
                return self.ask("Refund?", timeout=self.state.get("timeout"))
            finally:
                ended.set()

    Asking.ended = ended = threading.Event()
    return Asking


@pytest.fixture
def paying(chat):
    def build(**options):
        @effect(approval=True, **options)
        def pay():
            chat.post("paid")
            return "paid"

        return flow_of(lambda: (chat.post("please approve"), pay())[1])

    return build


@pytest.fixture
def elsewhere(tmp_path):
    """The store, as a process without the job in its memory has it."""
    with closing(Jobs.open(tmp_path / "state")) as jobs:
        yield jobs


def decide(runtime, verdict="approve"):
    approval = runtime.approvals()[0]
    return getattr(runtime, verdict)(approval.approval_id, approval.payload_hash)


def ended(runtime, action_id="job"):
    wait_until(lambda: runtime.inspect(action_id).status != "running")
    return runtime.inspect(action_id)


def test_a_step_that_posts_and_then_asks_posts_once(open_runtime, asking, chat, elsewhere):
    runtime = open_runtime(asking)
    job = runtime.start("it", action_id="job")
    assert (job.phase, job.waiting_for[0]["message"]) == ("awaiting_feedback", "Refund?")
    assert "'work'" in job.held
    job = runtime.feedback("job", "yes")
    assert (job.output["raw"], job.attempt, job.held, chat.posts) == ("yes", 1, None, ["please look"])
    events = elsewhere.events(elsewhere.find("job"))
    assert [event.sequence for event in events] == list(range(job.event_count))
    assert [event.name for event in events][-4:] == ["awaiting_feedback", "answered", "step_completed", "completed"]


def test_an_approval_goes_on_in_place(open_runtime, paying, chat):
    runtime = open_runtime(paying())
    assert runtime.start("it").phase == "awaiting_approval"
    job = decide(runtime)
    assert (job.output["raw"], job.attempt, chat.posts) == ("paid", 1, ["please approve", "paid"])


def test_a_job_that_can_be_replayed_leaves_memory(open_runtime):
    class Quiet(Flow):
        @start()
        def work(self):
            return self.ask("Refund?")

    runtime = open_runtime(Quiet)
    assert runtime.start("it", action_id="job").held is None
    assert runtime.feedback("job", "yes").attempt == 2


def test_an_answer_from_another_process_reaches_the_held_job(open_runtime, asking, chat, elsewhere):
    runtime = open_runtime(asking)
    runtime.start("it", action_id="job")
    give_feedback(elsewhere, "job", None, "yes")
    assert (ended(runtime).output["raw"], chat.posts) == ("yes", ["please look"])


def test_another_runtime_returns_the_result_of_the_held_job(open_runtime, paying, chat):
    open_runtime(flow := paying()).start("it")
    assert (decide(open_runtime(flow)).output["raw"], chat.posts) == ("paid", ["please approve", "paid"])


def test_a_held_question_whose_time_is_up_gets_none(open_runtime, asking, chat):
    runtime = open_runtime(asking)
    runtime.start("it", {"timeout": 0.4}, action_id="job")
    assert (ended(runtime).status, chat.posts) == ("completed", ["please look"])


@pytest.mark.parametrize("closed", [False, True])
def test_a_rejection_ends_a_held_job(open_runtime, paying, chat, closed):
    runtime = open_runtime(flow := paying())
    runtime.start("it", action_id="job")
    if closed:
        runtime.close()
        runtime = open_runtime(flow)
    job = decide(runtime, "reject")
    assert (job.phase, job.held, job.uncertain_outcome, chat.posts) == ("rejected", None, False, ["please approve"])
    assert runtime.fork("job").phase == "awaiting_approval"


def test_an_approval_expires_under_a_held_job(open_runtime, paying):
    runtime = open_runtime(paying(approval_ttl=0.4))
    runtime.start("it", action_id="job")
    assert ended(runtime).error.type == "ApprovalExpired"


@pytest.mark.parametrize("closed", [False, True])
def test_a_cancel_ends_a_held_job_and_frees_its_thread(open_runtime, asking, closed):
    runtime = open_runtime(asking)
    runtime.start("it", action_id="job")
    with pytest.raises(Conflict, match="is running"):
        runtime.fork("job")
    if closed:
        runtime.close()
        runtime = open_runtime(asking)
    job = runtime.cancel("job")
    assert (job.status, job.uncertain_outcome, job.waiting_for, asking.ended.is_set()) == ("cancelled", False, [], True)


def test_a_held_job_times_out_with_nobody_watching(open_runtime, asking):
    runtime = open_runtime(asking)
    runtime.start("it", action_id="job", timeout_ms=1500)
    assert ended(runtime).error.type == "TimeoutError"


def test_the_executing_clock_stands_still_while_a_job_is_held(open_runtime, asking, elsewhere):
    runtime = open_runtime(asking)
    elsewhere.admit(Request("it", "job", {}, timeout_ms=600_000, clock="executing"))
    runtime.recover("job")
    assert (stored := elsewhere.find("job")).held and stored.deadline is None and 500 < stored.seconds_left < 600
    assert runtime.feedback("job", "yes").status == "completed"


def test_a_pause_keeps_an_answered_job_where_it_is(open_runtime, paying, chat):
    runtime = open_runtime(paying())
    runtime.start("it", action_id="job")
    runtime.pause()
    assert (decide(runtime).phase, chat.posts) == ("queued", ["please approve"])
    runtime.unpause()
    job = runtime.resume("job")
    assert (job.status, job.attempt, chat.posts) == ("completed", 1, ["please approve", "paid"])


def test_after_its_runtime_has_closed_a_job_stops_for_review_and_keeps_its_answer(open_runtime, asking, chat):
    with open_runtime(asking) as runtime:
        runtime.start("it", action_id="job")
    runtime = open_runtime(asking)
    assert ((job := runtime.inspect("job")).phase, job.held) == ("awaiting_feedback", None)
    job = runtime.feedback("job", "yes")
    assert (job.phase, chat.posts) == ("needs_review", ["please look"]) and "'work'" in job.error.message
    assert runtime.resume("job").output["raw"] == "yes"


def test_an_approval_outlasts_the_review(open_runtime, paying, chat):
    with open_runtime(flow := paying()) as runtime:
        runtime.start("it", action_id="job")
    runtime = open_runtime(flow)
    assert (decide(runtime).phase, runtime.approvals(), chat.posts) == ("needs_review", [], ["please approve"])
    assert (runtime.resume("job").output["raw"], chat.posts.count("paid")) == ("paid", 1)


def test_a_held_job_is_held_once_and_stays_so(tmp_path, asking, monkeypatch):
    looks, holds = threading.Semaphore(0), []
    look, hold = Waiter._look, Waiter._hold_or_leave_memory
    monkeypatch.setattr(Waiter, "_look", lambda *args: (look(*args), looks.release()))
    monkeypatch.setattr(Waiter, "_hold_or_leave_memory", lambda *args: (holds.append(None), hold(*args)))
    with Runtime({"it": asking}, tmp_path / "state") as runtime:
        runtime.start("it", action_id="job")
        assert all(looks.acquire(timeout=60) for _ in range(25))
        assert (len(holds), runtime.inspect("job").phase) == (1, "awaiting_feedback")


def test_past_the_limit_the_oldest_job_leaves_memory(tmp_path, asking):
    with Runtime({"it": asking}, tmp_path / "state", max_held_jobs=2) as runtime:
        for name in "abc":
            runtime.start("it", action_id=name)
        wait_until(lambda: runtime.inspect("a").held is None)
        assert [runtime.feedback(name, "yes").phase for name in "abc"] == ["needs_review", "done", "done"]


def test_async_waits_side_by_side_leave_their_loop_free(open_runtime, chat):
    @effect(approval=True)
    async def pay(name):
        chat.post(name)

    class Two(Flow):
        @start()
        async def work(self):
            chat.post("please approve")
            await asyncio.gather(pay("ann"), pay("bob"))

    runtime = open_runtime(Two)
    runtime.start("it", action_id="job")
    wait_until(lambda: len(runtime.inspect("job").waiting_for) == 2)
    first = runtime.approvals()[0].payload["name"]
    job = decide(runtime)
    assert (job.phase, len(job.waiting_for), chat.posts) == ("awaiting_approval", 1, ["please approve", first])
    assert (decide(runtime).attempt, sorted(chat.posts)) == (1, ["ann", "bob", "please approve"])


def test_a_caller_that_gives_up_withdraws_its_approval(open_runtime, chat):
    give_up = threading.Event()

    @effect(approval=True)
    async def pay():
        chat.post("paid")

    class Impatient(Flow):
        @start()
        async def work(self):
            chat.post("please approve")
            payment = asyncio.ensure_future(pay())
            await asyncio.to_thread(give_up.wait, 60)
            payment.cancel()
            await asyncio.wait([payment])
            return "unpaid"

    runtime = open_runtime(Impatient)
    assert runtime.start("it", action_id="job").held
    give_up.set()
    assert (ended(runtime).output["raw"], chat.posts) == ("unpaid", ["please approve"])
    assert runtime.approvals(status="all")[0].status == "withdrawn"


def test_a_question_can_be_answered_while_a_step_beside_it_works(open_runtime, chat, elsewhere):
    answered = threading.Event()

    @effect
    def slow():
        return answered.wait(60)

    class Beside(Flow):
        @start()
        def person(self):
            chat.post(self.ask("Refund?"))
            answered.set()

        @start()
        def machine(self):
            chat.post(slow())

    runtime = open_runtime(Beside)
    elsewhere.admit(Request("it", "job", {}))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(runtime.recover, "job")
        wait_until(lambda: (job := runtime.inspect("job")).waiting_for and job.phase == "executing")
        give_feedback(elsewhere, "job", None, "yes")
        assert running.result().attempt == 1
    assert (ended(runtime).status, chat.posts) == ("completed", ["yes", "True"])


def race(person, rule_decides):
    class Raced(Flow):
        @start()
        def begin(self):
            pass

        by_person = listen(begin)(person)

        @listen(begin)
        async def rule(self):
            while not rule_decides.is_set():
                await asyncio.sleep(0.01)
            return "by rule"

        @listen(or_("by_person", "rule"))
        def decided(self, how):
            return getattr(how, "feedback", how)

    return Raced


def asks():
    def by_person(self):
        return self.ask("Refund?")

    return by_person


def is_reviewed():
    @human_feedback(message="Refund?")
    def by_person(self):
        return "a draft"

    return by_person


def crew(script, *tools, **task):
    clerk = Agent(role="Clerk", goal="Work", backstory="Careful", llm=ScriptedModel(script), tools=list(tools))
    return Crew(agents=[clerk], tasks=[Task(description="Do it.", expected_output="Text", agent=clerk, **task)])


def has_a_task_reviewed():
    def by_person(self):
        return crew(["a draft"], human_input=True).kickoff().raw

    return by_person


def has_a_tool_ask():
    def by_person(self):
        @tool("ask")
        def ask() -> str:
            """Ask a person."""
            return self.ask("Refund?")

        return crew([call("ask"), "{results}"], ask).kickoff().raw

    return by_person


@pytest.mark.parametrize("person", [has_a_task_reviewed, has_a_tool_ask])
def test_a_crew_that_loses_a_race_while_it_asks_holds_nothing_up(open_runtime, monkeypatch, person):
    monkeypatch.setattr("crewledger.flows.engine.waiter.IDLE_SECONDS", 0.2)
    runtime = open_runtime(race(person(), rule_decides := threading.Event()))
    assert runtime.start("it", action_id="job").held
    rule_decides.set()
    assert ((job := ended(runtime)).output["raw"], job.waiting_for) == ("by rule", [])


def test_a_held_task_takes_several_rounds_of_feedback(open_runtime, chat):
    runtime = open_runtime(flow_of(lambda: (chat.post("hi"), crew(["one", "two"], human_input=True).kickoff().raw)[1]))
    runtime.start("it", action_id="job")
    assert runtime.feedback("job", "Shorter.").held
    assert ((job := runtime.feedback("job", "")).status, job.attempt, chat.posts) == ("completed", 1, ["hi"])


def test_each_item_of_a_held_batch_posts_once(open_runtime, asking, chat):
    runtime = open_runtime(asking)
    job = runtime.start("it", {"inputs": [{}] * 6}, operation="batch_run", action_id="job")
    while job.status == "running":
        entry = job.waiting_for[0]
        job = runtime.feedback("job", str(entry["item_index"]), request_id=entry["request_id"])
    assert ([result["raw"] for result in job.output["results"]], len(chat.posts)) == (list("012345"), 6)


@pytest.mark.parametrize("person", [asks, is_reviewed])
@pytest.mark.parametrize("winner", ["by rule", "by person"])
def test_either_side_can_win_a_race_with_a_person(open_runtime, monkeypatch, person, winner):
    monkeypatch.setattr("crewledger.flows.engine.waiter.IDLE_SECONDS", 0.2)
    runtime = open_runtime(race(person(), rule_decides := threading.Event()))
    assert "race" in runtime.start("it", action_id="job").held
    if winner == "by rule":
        rule_decides.set()
    else:
        runtime.feedback("job", winner)
    assert ((job := ended(runtime)).output["raw"], job.waiting_for) == (winner, [])


def test_a_race_that_loses_its_process_is_run_again(open_runtime, monkeypatch, elsewhere):
    monkeypatch.setattr("crewledger.flows.engine.waiter.IDLE_SECONDS", 0.2)
    monkeypatch.setattr("crewledger.flows.runner.attempts._DRAIN_SECONDS", 0.3)
    with open_runtime(flow := race(asks(), rule_decides := threading.Event())) as runtime:
        assert runtime.start("it", action_id="job").held
    rule_decides.set()
    wait_until(lambda: elsewhere.database.owners.dead(elsewhere.find("job").owner))
    assert open_runtime(flow).recover("job").output["raw"] == "by rule"


def test_input_history_outlasts_replay(open_runtime):
    class Answers:
        def request_input(self, message, flow, metadata=None):
            return "blue"

    outages = [RuntimeError("outage")]

    class Survey(Flow):
        @start()
        def first(self):
            self.ask("Colour?", metadata={"form": 1})

        @listen(first)
        def last(self):
            self.ask("Sky?")
            if outages:
                raise outages.pop()
            return str([(entry["message"], entry["response"], entry["metadata"]) for entry in self._input_history])

    runtime = open_runtime(lambda: Survey(input_provider=Answers()))
    assert runtime.start("it", action_id="job").status == "failed"
    assert runtime.resume("job").output["raw"] == str([("Colour?", "blue", {"form": 1}), ("Sky?", "blue", None)])


@pytest.mark.slow
def test_a_program_that_never_closes_its_runtime_still_exits(tmp_path, elsewhere):
    program = """
import pathlib
from crewai.flow.flow import Flow, start
from crewledger.flows import Runtime

class Asking(Flow):
    @start()
    def work(self):
        pathlib.Path("posted").write_text("please look")
        return self.ask("Refund?")

assert Runtime({"it": Asking}, "state").start("it", action_id="job").held
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=120)
    assert ((job := elsewhere.find("job")).phase, job.held) == ("awaiting_feedback", None)


def test_an_answer_alone_brings_the_verdict_on_a_job_that_has_lost_its_process(tmp_path, asking, elsewhere):
    with Runtime({"it": asking}, tmp_path / "state", max_held_jobs=0) as runtime:
        assert runtime.start("it", action_id="job").held is None
    assert give_feedback(elsewhere, "job", None, "yes").phase == "needs_review"


def test_a_held_job_whose_row_is_damaged_leaves_memory_at_once(tmp_path, asking, elsewhere):
    with Runtime({"ask": asking}, tmp_path / "state") as runtime:
        assert runtime.start("ask", {}, action_id="a").held
        elsewhere.database.write(lambda change: change.execute("UPDATE flow_states SET state_json = '{'"))
        assert asking.ended.wait(20)
