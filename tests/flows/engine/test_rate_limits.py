"""`requests_per_minute` and CrewAI's `max_rpm`, shared by jobs."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from crewai import Agent, Crew, Task
from crewai.flow.flow import Flow, start
from crewai.utilities.rpm_controller import RPMController

from crewledger.flows import Entry, Policy, RegistryError, Runtime, current_job
from crewledger.flows.engine.scopes.order.pauses import Pauses
from crewledger.flows.store import model_requests
from crewledger.flows.testing import ScriptedModel
from support.flows import flow_of
from support.lab import answer, die
from support.waiting import wait_until


class Provider:
    """Counts the requests, and the calls that have been told to wait."""

    def __init__(self):
        self.asked, self.waiting = [], set()

    def model(self, name="gpt-4o"):
        return ScriptedModel([lambda _: self.asked.append(time.time()) or "Done."], model=name)

    def crew(self, role="Clerk", of_agent=None, of_crew=None):
        agent = Agent(role=role, goal="Help", backstory="None", llm=self.model(), max_rpm=of_agent)
        return Crew(agents=[agent], tasks=[Task(description="Do", expected_output="It", agent=agent)], max_rpm=of_crew)


provider = Provider()


@pytest.fixture(autouse=True)
def watch_the_limiter(monkeypatch):
    provider.__init__()
    reserve = model_requests.reserve

    def watched(database, limits, request_id):
        seconds = reserve(database, limits, request_id)
        (provider.waiting.add if seconds else provider.waiting.discard)(request_id)
        return seconds

    monkeypatch.setattr(model_requests, "reserve", watched)


@pytest.fixture
def open_over(tmp_path):
    with ExitStack() as opened:
        yield lambda registry, **options: opened.enter_context(Runtime(registry, tmp_path / "state", **options))


def limited(target, requests=1, model="gpt-4o"):
    return Entry(target, policy=Policy(requests_per_minute={model: requests}))


def a_minute_passes(runtime):
    sql = "UPDATE model_requests SET expires_at = expires_at - 66"
    runtime._jobs.database.write(lambda transaction: transaction.execute(sql).rowcount)


def settle_at(asked, waiting):
    wait_until(lambda: len(provider.asked) + len(provider.waiting) >= asked + waiting)
    assert (len(provider.asked), len(provider.waiting)) == (asked, waiting)


def test_no_window_has_more_requests_whichever_nodes_ask(connect, monkeypatch):
    monkeypatch.setattr(model_requests, "WINDOW_SECONDS", 0.1)
    databases, sent = [connect().database for _ in range(4)], []

    def ask(number):
        database, limits = databases[number % 4], {"model": 3, f"agent {number % 2}": 2}
        wait_until(lambda: not model_requests.reserve(database, limits, str(number)), pause=0.005)
        sent.append((time.time(), number % 2))
        model_requests.note_answer(database, limits, str(number))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(ask, range(12)))
    for agents, limit in (({0, 1}, 3), ({0}, 2), ({1}, 2)):
        times = sorted(at for at, agent in sent if agent in agents)
        assert min(later - earlier for earlier, later in zip(times, times[limit:], strict=False)) >= 0.1


def test_a_models_limit_is_shared_by_crews_and_runtimes(open_over):
    ask = flow_of(lambda: provider.model().call("Hello"))
    other = flow_of(lambda: provider.model("another").call("Hello"))
    registry = {"a": limited(ask, 2, "openai/gpt-4o"), "b": limited(ask, 9), "c": ask, "other": other}
    runtimes = [open_over(registry), open_over(registry)]
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(runtimes[n % 2].start, crew) for n, crew in enumerate("abcc")]
        settle_at(2, 2)
        assert runtimes[0].start("other").status == "completed"
        a_minute_passes(runtimes[0])
        assert [job.result().status for job in jobs] == ["completed"] * 4


@pytest.mark.parametrize("limit", [{"of_agent": 2}, {"of_crew": 2}], ids=str)
def test_max_rpm_is_shared_by_the_jobs_of_an_entry(open_over, limit):
    runtime = open_over({"it": lambda: provider.crew("{name}", **limit), "other": lambda: provider.crew(**limit)})
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(runtime.start, "it", {"name": f"Clerk {n}"}) for n in range(4)]
        settle_at(2, 2)
        assert runtime.start("other").status == "completed"
        a_minute_passes(runtime)
        assert [job.result().status for job in jobs] == ["completed"] * 4


def test_an_async_crew_waits_for_max_rpm_in_the_store_and_not_in_crewai(open_over):
    class Twice(Flow):
        @start()
        async def work(self):
            crew = provider.crew(of_agent=1)
            crew.tasks.append(Task(description="Again", expected_output="It", agent=crew.agents[0]))
            await crew.akickoff()

    runtime = open_over({"it": Twice})
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(runtime.start, "it")
        settle_at(1, 1)
        a_minute_passes(runtime)
        assert job.result().status == "completed"


def test_each_agent_has_its_own_max_rpm_and_a_controller_of_the_users_is_left_alone(open_over):
    def work():
        (own := RPMController(max_rpm=5)).check_or_wait()
        own.stop_rpm_counter()
        provider.crew("First", of_agent=1).kickoff()
        provider.crew("Second", of_agent=1).agents[0].kickoff("Hello")
        return own._current_rpm

    assert open_over({"it": flow_of(work)}).start("it").output["raw"] == "1"


def test_a_waiting_call_is_cancelled_at_once_and_leaves_no_trace(open_over, monkeypatch):
    progress = threading.Event()
    runtime = open_over({"it": lambda: provider.crew(of_agent=1)})
    runtime.start("it")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(runtime.start, "it", action_id="job")
        settle_at(1, 1)
        monkeypatch.setattr(Pauses, "note_progress", lambda _: progress.set())
        assert progress.wait(30), "replay would take the job for stuck"
        job = runtime.cancel("job")
    assert (job.status, job.uncertain_outcome, job.cost, len(provider.asked)) == ("cancelled", False, 0, 1)
    assert "model" not in [entry.kind for entry in runtime.inspect("job").timeline]


def test_a_waiting_call_leaves_its_event_loop_free_and_a_timeout_there_replays(open_over):
    class Impatient(Flow):
        @start()
        async def work(self):
            model = provider.model()
            await model.acall("First")
            waiting = asyncio.ensure_future(model.acall("Second"))
            while not provider.waiting:
                await asyncio.sleep(0.01)
            waiting.cancel()
            await asyncio.wait([waiting])
            return self.ask("Go on?") and waiting.cancelled()

    runtime = open_over({"it": limited(Impatient)})
    assert runtime.start("it", action_id="job").phase == "awaiting_feedback"
    a_minute_passes(runtime)
    assert runtime.feedback("job", "yes").output["raw"].lower() == "true" and len(provider.asked) == 1


def test_throttled_jobs_hold_up_no_other_crew_or_customer_and_few_are_started(open_over):
    def work():
        return current_job().action_id == "small" or provider.model().call("Hello")

    runtime = open_over({"it": limited(flow_of(work)), "other": flow_of(lambda: "done")}, max_concurrency=1)
    for number in range(4):
        runtime.submit("it", action_id=f"big{number}", concurrency_key="big")
    settle_at(1, 1)
    runtime.submit("other", action_id="other"), runtime.submit("it", action_id="small", concurrency_key="small")
    wait_until(lambda: runtime.get("other").status == runtime.get("small").status == "completed")
    assert [runtime.get(f"big{number}").phase for number in range(4)] == ["done", "executing", "queued", "queued"]
    a_minute_passes(runtime)
    settle_at(2, 1)


def test_a_throttled_call_is_not_put_off_by_a_sleep_beside_it(open_over):
    class Both(Flow):
        @start()
        async def work(self):
            await provider.model().acall("First")
            await asyncio.gather(provider.model().acall("Second"), current_job().sleep_async(86_400))

    runtime = open_over({"it": limited(Both)})
    runtime.submit("it", action_id="job")
    wait_until(lambda: runtime._runner._attempts.throttled())
    a_minute_passes(runtime)
    wait_until(lambda: len(provider.asked) == 2)


def test_a_kill_during_the_wait_costs_nothing_and_replayed_calls_do_not_wait(lab):
    def work():
        reserve = model_requests.reserve
        model_requests.reserve = lambda *arguments: reserve(*arguments) and die()
        return [ScriptedModel("Done.").call(prompt) for prompt in ("First", "Second")]

    def go_on(runtime):
        assert [entry.status for entry in runtime.inspect("job").timeline if entry.kind == "model"] == ["returned"]
        # There is room for one call, so the job dies again if the replayed one is counted.
        a_minute_passes(runtime)
        return runtime.recover("job")

    lab.start(limited(flow_of(work), model="scripted"), kill="never")
    assert answer(lab.then(go_on)) and lab.asked == 2


@pytest.mark.parametrize("limits", [{"gpt-4o": 0}, {"gpt-4o": 1.5}, {"": 1}, {"gpt-4o ": 1}, 500])
def test_a_bad_limit_is_refused(limits):
    with pytest.raises(RegistryError, match="requests_per_minute"):
        Policy(requests_per_minute=limits)
