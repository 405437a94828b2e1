"""Concurrent calls replay in the order in which they ended, and timeouts run out again.

The first attempt is ordered by signals. Sleeps only make the replay slow where the first attempt was quick.
"""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from crewai.flow.flow import Flow, start
from crewai.tools import tool

from crewledger import flows
from crewledger.flows.testing import ScriptedModel, call
from support.ordinary import crew_of, did, effect, flow_of, pause, way, ways


def step(body):
    return flows.resumable(flow_of(lambda flow: (body(), pause())[0]))


def async_step(body):
    @flows.resumable
    class Work(Flow):
        @start()
        async def work(self):
            result = await body()
            await asyncio.to_thread(pause)
            return str(result)

    return Work


def backwards():
    """Signals by which "c" ends first and "a" last, as each waits until the one before it has been collected."""
    turns = {name: threading.Event() for name in "abc"}
    turns["c"].set()

    def collected(name):
        turns[{"c": "b", "b": "a", "a": "a"}[name]].set()
        return name

    return turns, collected


def on_replay(seconds):
    return seconds if way() == "recover" else 0


@pytest.mark.slow
@ways("kill")
def test_effects_on_threads_end_in_their_order_though_the_first_is_slow_on_replay():
    turns, collected = backwards()
    quote = effect(lambda name: (turns[name].wait(), did(name), name)[2])

    def ask(name):
        time.sleep(on_replay(3.5 * (name == "c")))
        return quote(name)

    def work():
        with ThreadPoolExecutor(3) as pool:
            return [collected(done.result()) for done in as_completed([pool.submit(ask, name) for name in "abc"])]

    return step(work)


@ways("kill")
def test_crews_end_in_their_order():
    turns, collected = backwards()

    @tool("pay")
    def pay(name: str) -> str:
        """Pay."""
        turns[name].wait()
        did(name)
        return name

    async def work():
        crews = [crew_of([call("pay", name=name), name], pay, text=name).kickoff_async() for name in "abc"]
        return [collected((await done).raw) for done in asyncio.as_completed(list(map(asyncio.ensure_future, crews)))]

    return async_step(work)


@pytest.mark.slow
@ways("kill")
def test_a_new_effect_waits_for_a_sibling_that_is_slow_on_replay():
    pay, paid = effect(lambda name: did(name)), threading.Event()

    def late():
        if way() != "recover":
            paid.wait()
            pause()
        pay("late")

    def work():
        thread = threading.Thread(target=lambda: (time.sleep(on_replay(3.5)), pay("early"), paid.set()))
        thread.start()
        late()
        thread.join()

    return flows.resumable(flow_of(lambda flow: work()))


@pytest.mark.slow
@ways("kill")
def test_a_lock_that_is_taken_in_another_order_holds_nothing_up():
    pay, lock, first_done = effect(lambda name: (did(name), name)[1]), threading.Lock(), threading.Event()

    def pay_alone(name):
        if (name == "a") == (way() == "recover"):
            first_done.wait()
        with lock:
            first_done.set()
            return pay(name)

    def work():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(pay_alone, "ab"))

    return step(work)


class Slow(ScriptedModel):
    """It answers at once after the crash."""

    async def acall(self, messages, *args, **kwargs):
        await asyncio.sleep(0 if way() == "recover" else 60)
        return "main"


@ways("kill", "wait")
def test_a_model_call_that_timed_out_does_so_again():
    async def work():
        try:
            return await asyncio.wait_for(Slow("main").acall("Hello"), 0.3)
        except asyncio.TimeoutError:
            return "fallback"

    return async_step(work)


@pytest.mark.slow
@ways("kill")
def test_the_loser_of_a_race_is_cancelled_again():
    async def work():
        racers = [asyncio.ensure_future(model.acall("Hello")) for model in (Slow("main"), ScriptedModel("spare"))]
        racers[1] = asyncio.ensure_future(asyncio.wait_for(racers[1], 60))
        done, pending = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        for racer in pending:
            racer.cancel()
        await asyncio.wait(pending)
        return [racer.result() for racer in done]

    return async_step(work)


def outlasting():
    """A call that ends only once its caller has given up on it, and then before the job is disturbed."""
    given_up, ended = threading.Event(), threading.Event()
    fetch = effect(lambda: (given_up.wait(), did("fetched"), "fresh")[2])

    def give_up():
        given_up.set()
        ended.wait()
        return "stale"

    return lambda: (fetch(), ended.set())[0], give_up


@ways("kill")
def test_a_future_that_was_too_late_is_too_late_again():
    fetch, give_up = outlasting()

    def work():
        with ThreadPoolExecutor(1) as pool:
            try:
                return pool.submit(fetch).result(timeout=0.5)
            except TimeoutError:
                return give_up()

    return step(work)


@pytest.mark.slow
@ways("kill")
def test_a_thread_that_was_not_joined_in_time_is_not_again():
    fetch, give_up = outlasting()

    def work():
        (thread := threading.Thread(target=fetch)).start()
        thread.join(0.5)
        return give_up() if thread.is_alive() else "fresh"

    return step(work)


@pytest.mark.slow
@ways("kill")
def test_an_abandoned_crew_is_too_late_again():
    given_up, ended = threading.Event(), threading.Event()

    async def work():
        crew = crew_of(lambda messages: (given_up.wait(), "fresh")[1])
        try:
            return await asyncio.wait_for(asyncio.to_thread(lambda: (crew.kickoff().raw, ended.set())[0]), 2)
        except TimeoutError:
            given_up.set()
            await asyncio.to_thread(ended.wait)
            return "stale"

    return async_step(work)


@pytest.mark.slow
@ways("kill")
def test_a_call_that_was_in_time_does_not_wait_for_its_timeout():
    quote = effect(lambda name: (did(name), name)[1])

    async def work():
        return await asyncio.wait_for(asyncio.gather(*(asyncio.to_thread(quote, name) for name in "abc")), 600)

    return async_step(work)


def test_an_effect_that_was_cancelled_is_cancelled_again_and_stays_uncertain(tmp_path):
    tries = []

    @flows.effect
    async def charge():
        tries.append("charge")
        await asyncio.sleep(60)

    @flows.effect(approval=True)
    async def apologise():
        return "sorry"

    class Pays(Flow):
        @start()
        async def work(self):
            try:
                return await asyncio.wait_for(charge(), 1)
            except TimeoutError:
                return await apologise()

    with flows.Runtime({"case": Pays}, tmp_path, max_held_jobs=0) as runtime:
        runtime.start("case", {})
        [request] = runtime.approvals()
        job = runtime.approve(request.approval_id, request.payload_hash, approver="tester")

    assert (job.attempt, job.output["raw"], tries) == (2, "sorry", ["charge"])
    assert [each.name for each in job.uncertain_effects] == ["charge"]


@pytest.mark.slow
def test_a_job_that_failed_over_a_timeout_makes_the_call_again_when_it_is_resumed(tmp_path):
    outage = tmp_path / "outage"
    outage.touch()

    @flows.read_only
    async def fetch():
        await asyncio.sleep(60 * outage.exists())
        return "fetched"

    class Fetches(Flow):
        @start()
        async def work(self):
            return await asyncio.wait_for(fetch(), 0.1 if outage.exists() else 60)

    with flows.Runtime({"case": Fetches}, tmp_path / "state") as runtime:
        assert runtime.start("case", {}, action_id="job").error.type == "TimeoutError"
        outage.unlink()
        assert runtime.resume("job").output["raw"] == "fetched"


def test_the_order_of_calls_that_end_together_outlives_a_wait(tmp_path):
    together, confirmed = threading.Barrier(4), []
    quote = flows.read_only(lambda number: (together.wait(), number)[1])
    confirm = flows.effect(approval=True)(lambda order: confirmed.append(order))

    def work(flow):
        with ThreadPoolExecutor(4) as pool:
            order = [done.result() for done in as_completed([pool.submit(quote, number) for number in range(4)])]
        confirm(order)

    with flows.Runtime({"case": flow_of(work)}, tmp_path) as runtime:
        runtime.start("case", {})
        [request] = runtime.approvals()
        job = runtime.approve(request.approval_id, request.payload_hash, approver="tester")

    assert (job.status, confirmed) == ("completed", [request.payload["order"]])
