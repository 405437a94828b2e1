"""Signals, from the sender to `wait_for`."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from crewai.flow.flow import Flow, listen, or_, start

from crewledger.flows import Conflict, InvalidRequest, UnknownId, current_job
from crewledger.flows.engine.waiter import Waiter
from crewledger.flows.model.errors import QueueFull, TooLarge
from crewledger.flows.service import signals
from crewledger.flows.testing import Clock, sweep
from support.flows import flow_of


def next_signal(name="paid", timeout=None):
    try:
        return str(current_job().wait_for(name, timeout))
    except TimeoutError:
        return "late"


def reading(*waits):
    """A Flow that waits for each name, or name and timeout, in turn."""
    return flow_of(lambda: " ".join(next_signal(*([wait] if isinstance(wait, str) else wait)) for wait in waits))


def test_early_signals_are_kept_in_order_and_cost_no_further_attempt(open_runtime):
    runtime = open_runtime(reading("go", "paid", "paid", "paid"))
    [wait] = runtime.start("it", action_id="job").waiting_for
    assert (wait["kind"], wait["name"], wait["step"], wait["due_at"]) == ("signal", "go", "work", None)
    for payload in ({"$": 1}, None, [2]):
        assert runtime.signal("job", "paid", payload).phase == "waiting"
    unread = [(row.name, row.result) for row in runtime.inspect("job").timeline][-3:]
    assert unread == [("unread signal paid", payload) for payload in ({"$": 1}, None, [2])]
    job = runtime.signal("job", "go", "now", signal_id="evt_1")
    assert (job.output["raw"], job.attempt) == ("now {'$': 1} None [2]", 2)
    rows = [row for row in runtime.inspect("job").timeline if row.kind in ("wait", "note")]
    assert [row.name for row in rows] == ["wait_for go", *["wait_for paid"] * 3]
    assert rows[0].result == {"signal_id": "evt_1", "payload": "now"}


def test_a_signal_that_is_sent_twice_counts_once_even_after_the_end(open_runtime):
    runtime = open_runtime(reading("paid", "paid"))
    runtime.start("it", action_id="job")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: runtime.signal("job", "paid", {"a": 1, "b": 2}, signal_id="one"), range(4)))
    assert runtime.signal("job", "paid", {"b": 2, "a": 1}, signal_id="one").phase == "waiting"
    assert runtime.signal("job", "paid", 2, signal_id="two").output["raw"] == "{'a': 1, 'b': 2} 2"
    assert runtime.signal("job", "paid", 2, signal_id="two").status == "completed"
    for name, payload in (("paid", 3), ("refunded", 2)):
        with pytest.raises(Conflict, match="another name or body"):
            runtime.signal("job", name, payload, signal_id="two")
    with pytest.raises(Conflict, match="has ended"):
        runtime.signal("job", "paid", 3, signal_id="three")


def test_a_signal_that_comes_while_the_job_is_leaving_memory_is_not_missed(open_runtime, monkeypatch):
    leave = Waiter._hold_or_leave_memory

    def signal_first(waiter, run, *arguments):
        signals.send(runtime._jobs, run.job, "paid", "just now", None)
        leave(waiter, run, *arguments)

    monkeypatch.setattr(Waiter, "_hold_or_leave_memory", signal_first)
    runtime = open_runtime(reading("paid"))
    assert runtime.start("it").output["raw"] == "just now"


def test_a_signal_that_loses_to_the_timeout_is_kept_for_the_next_wait(open_runtime):
    runtime = open_runtime(reading(("paid", 3600), "go", ("paid", 0), ("paid", 0)))
    runtime.start("it", action_id="job")
    with Clock(runtime, skipped=3601):
        assert runtime.signal("job", "paid", 900).phase == "waiting"
        assert runtime.signal("job", "go", "on").output["raw"] == "late on 900 late"


def test_a_timeout_that_fails_the_job_is_not_retried_and_a_resume_waits_again(open_runtime):
    runtime = open_runtime(flow_of(lambda: current_job().wait_for("paid", 3600)))
    with Clock(runtime) as clock:
        runtime.submit("it", action_id="job")
        clock.skip(3700)
        error = runtime.get("job").error
        assert (error.type, error.failure_class, "'paid'" in error.message) == ("TimeoutError", "permanent", True)
        assert runtime.resume("job").phase == "waiting"
        assert runtime.signal("job", "paid", "at last").output["raw"] == "at last"


class Fragile(Flow):
    @start()
    def first(self):
        return next_signal("go") + next_signal()

    @listen(first)
    def second(self, got):
        if os.environ.get("BROKEN"):
            raise ValueError("broken")
        return got + next_signal()


def test_a_resume_and_a_fork_lose_no_signal(open_runtime, monkeypatch):
    runtime = open_runtime(Fragile)
    runtime.start("it", action_id="job")
    monkeypatch.setenv("BROKEN", "yes")
    runtime.signal("job", "paid", "1"), runtime.signal("job", "paid", "2")
    assert runtime.signal("job", "go", "0").status == "failed"
    with pytest.raises(Conflict, match="if it is resumed"):
        runtime.signal("job", "paid", "3")
    monkeypatch.delenv("BROKEN")
    assert [runtime.fork("job", from_step=step).output["raw"] for step in (None, "first", "second")] == ["012"] * 3
    assert runtime.resume("job").output["raw"] == "012"


def test_the_wait_that_loses_a_race_takes_no_signal(open_runtime):
    class Race(Flow):
        @start()
        async def work(self):
            job = current_job()
            tasks = [asyncio.create_task(each) for each in (job.wait_for_async("paid"), job.sleep_async(3600))]
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
            return f"{tasks.index(done.pop())} {await job.wait_for_async('go')} {await job.wait_for_async('paid')}"

    runtime = open_runtime(Race)
    with Clock(runtime) as clock:
        runtime.start("it", action_id="job")
        clock.skip(3601)
        runtime.signal("job", "paid", 900)
        assert runtime.signal("job", "go", "on").output["raw"] == "1 on 900"


def test_a_job_that_has_made_contact_gets_its_signal_in_place(open_runtime, tmp_path):
    def body():
        with (tmp_path / "chat").open("a") as file:
            file.write("please pay")
        return next_signal()

    runtime = open_runtime(flow_of(body))
    assert runtime.start("it", action_id="job").held
    job = runtime.signal("job", "paid", 900)
    assert (job.output["raw"], job.attempt, (tmp_path / "chat").read_text()) == ("900", 1, "please pay")


def test_bad_signals_are_named_and_not_kept(open_runtime, monkeypatch):
    monkeypatch.setattr(signals, "MAX_UNREAD_SIGNALS", 2)
    runtime = open_runtime(reading("go"))
    runtime.start("it", action_id="job")
    runtime.signal("job", "other"), runtime.signal("job", "other")
    for error, words, arguments in (
        (TooLarge, "limit is 262144", ("job", "go", "x" * 300_000)),
        (InvalidRequest, "name", ("job", "a/b")),
        (InvalidRequest, "payload", ("job", "go", {1, 2})),
        (UnknownId, "nobody", ("nobody", "go")),
        (QueueFull, "2 signals", ("job", "other")),
    ):
        with pytest.raises(error, match=words):
            runtime.signal(*arguments)
    assert runtime.signal("job", "go", "awaited").output["raw"] == "awaited"


def test_erasing_a_job_removes_its_signals(open_runtime, tmp_path):
    runtime = open_runtime(reading("paid"))
    runtime.start("it", action_id="job")
    runtime.signal("job", "other", "UNREAD-SECRET"), runtime.signal("job", "paid", "READ-SECRET")
    runtime.erase("job")
    assert not any(b"READ-SECRET" in path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file())


class Patient(Flow):
    @start()
    def nap(self):
        self.state["due"] = time.time() + 86_400

    @listen(nap)
    def work(self):
        current_job().sleep(86_400)
        return f"{time.time() >= self.state['due']} {next_signal()} {next_signal('never', 60)}"


@pytest.mark.slow
def test_the_sweep_skips_time_and_sends_signals():
    report = sweep(Patient, signals={"paid": 900}, points=["before-wait", "after-wait", "before-settle"])
    assert report.clean.job.output["raw"] == "True 900 late"
    assert (len(report.recovered) >= 7, report.stopped) == (True, [])


def test_sending_to_a_job_that_is_at_work_does_not_wait_for_it(open_runtime, monkeypatch):
    entered, gate = threading.Event(), threading.Event()
    monkeypatch.setattr(threading, "test_work", lambda: (entered.set(), gate.wait()), raising=False)
    runtime = open_runtime(flow_of(lambda: (threading.test_work(), next_signal())[1]))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(runtime.start, "it", action_id="job")
        assert entered.wait(60)
        assert runtime.signal("job", "paid", 900).phase == "executing"
        gate.set()
        assert (running.result().output["raw"], running.result().attempt) == ("900", 1)


@pytest.mark.parametrize("winner", ["paid", "expired"])
def test_a_signal_and_a_sleep_race_as_steps_across_a_restart(open_runtime, winner):
    class Race(Flow):
        @start()
        def begin(self):
            pass

        @listen(begin)
        def payment(self):
            return current_job().wait_for("paid")

        @listen(begin)
        def deadline(self):
            current_job().sleep(3600)
            return "expired"

        @listen(or_(payment, deadline))
        def end(self, result):
            return result

    with open_runtime(Race) as first:
        assert first.start("it", action_id="job").phase == "waiting"
    runtime = open_runtime(Race)
    with Clock(runtime) as clock:
        runtime.signal("job", "paid", "paid") if winner == "paid" else clock.skip(3601)
    assert runtime.get("job").output["raw"] == winner
