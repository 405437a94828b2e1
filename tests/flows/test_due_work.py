"""What an open `Runtime` runs by itself, and what it leaves alone."""

import os
import threading
from contextlib import ExitStack

import pytest
from crewai.flow.flow import Flow, listen, start

from crewledger.flows import Entry, Policy, Retry, Runtime, current_job, effect
from crewledger.flows.runner import background
from crewledger.flows.testing import Clock
from support.flows import flow_of
from support.lab import JOB, Lab
from support.waiting import wait_until


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "_SETTLE_IN_SECONDS", 0)
    monkeypatch.setattr(background, "_POLL_SECONDS", 0.02)
    with ExitStack() as stack:
        yield lambda target, **options: stack.enter_context(
            Runtime({"target": target} if target else {}, tmp_path / "state", **options)
        )


def ended(runtime, action_id):
    """Only reads, since `Runtime.wait` would run the job."""
    return wait_until(lambda: (job := runtime.get(action_id)).status != "running" and job)


def napping():
    current_job().sleep(3600)
    return "rested"


def test_it_wakes_a_job_that_an_earlier_runtime_left_asleep(opened):
    with opened(flow_of(napping)) as first:
        assert first.start("target", action_id="job").phase == "waiting"
    runtime = opened(flow_of(napping))
    with Clock(runtime, skipped=3601):
        assert ended(runtime, "job").output["raw"] == "rested"


def test_it_ends_a_waiting_job_that_is_past_its_timeout_or_whose_approval_has_expired(opened):
    @effect(approval=True, approval_ttl=60)
    def pay():
        raise AssertionError

    runtime = opened(flow_of(lambda: napping() if current_job().action_id == "slow" else pay()))
    runtime.start("target", action_id="slow", timeout_ms=60_000), runtime.start("target", action_id="gated")
    with Clock(runtime, skipped=61):
        assert (ended(runtime, "slow").error.type, ended(runtime, "gated").phase) == ("TimeoutError", "rejected")


@pytest.mark.slow
def test_it_recovers_a_submitted_job_and_leaves_one_that_a_caller_was_running(opened, tmp_path):
    lab, target = Lab(tmp_path), flow_of(lambda: "done")
    lab.start(target, kill="before-step")
    lab.then(lambda runtime: runtime.wait(runtime.submit("target", action_id="sent").action_id), kill="before-step")
    runtime = opened(target)
    assert ended(runtime, "sent").output["raw"] == "done"
    assert runtime.inspect(JOB).interrupted


def test_a_job_that_start_left_queued_in_a_pause_stays_for_its_caller(opened):
    runtime = opened(flow_of(lambda: "done"), max_concurrency=1)
    runtime.pause()
    runtime.start("target", action_id="started"), runtime.submit("target", action_id="sent")
    runtime.unpause()
    assert (ended(runtime, "sent").status, runtime.get("started").phase) == ("completed", "queued")


def test_a_short_lived_runtime_runs_only_its_own_jobs(opened, monkeypatch):
    opened(None).submit("target", action_id="theirs")
    for options in ({"background": False}, {}):
        monkeypatch.setattr(background, "_SETTLE_IN_SECONDS", 0 if options else 600)
        with opened(flow_of(lambda: "done"), max_concurrency=1, **options) as runtime:
            assert ended(runtime, runtime.submit("target").action_id).status == "completed"
            assert runtime.get("theirs").attempt == 0


def test_it_runs_so_many_at_once_and_closing_puts_them_back_with_nothing_in_doubt(opened, tmp_path, monkeypatch):
    gate, entered = threading.Event(), threading.Semaphore(0)
    monkeypatch.setattr(threading, "test_effect", lambda: (entered.release(), gate.wait()), raising=False)

    @effect
    def pay():
        threading.test_effect()
        with (tmp_path / "paid").open("a") as file:
            file.write(current_job().action_id)

    class Pays(Flow):
        @start()
        def first(self):
            pay()

        @listen(first)
        def second(self):
            return "done"

    runtime, reader = opened(Pays, max_concurrency=2), opened(None)
    for action_id in "abc":
        runtime.submit("target", action_id=action_id)
    assert entered.acquire(timeout=60) and entered.acquire(timeout=60)
    (closing := threading.Thread(target=runtime.close)).start()
    wait_until(lambda: all(attempt.control.draining for attempt in runtime._runner._attempts._running))
    gate.set()
    closing.join()
    assert [(job.phase, job.attempt) for job in map(reader.get, "abc")] == [("queued", 1), ("queued", 1), ("queued", 0)]
    runtime = opened(Pays)
    assert [ended(runtime, action_id).status for action_id in "abc"] == ["completed"] * 3
    assert sorted((tmp_path / "paid").read_text()) == ["a", "b", "c"]


class Tree(Flow):
    @start()
    def work(self):
        if self.state.get("nap"):
            return napping()
        outputs = current_job().map("target", self.state.get("children", []), concurrency=2)
        return f"({''.join(output['raw'] for output in outputs)})"


@pytest.mark.parametrize("options", [{}, {"background": False}])
def test_start_gives_the_result_of_a_parent_and_returns_once_its_children_sleep(opened, options):
    runtime = opened(Tree, max_concurrency=1, **options)
    assert runtime.start("target", {"children": [{}, {"children": [{}]}, {}]}).output["raw"] == "(()(())())"
    job = runtime.start("target", {"children": [{"nap": True}, {}]})
    assert (job.phase, job.waiting_for[0]["kind"]) == ("waiting", "jobs")
    with Clock(runtime, skipped=3601):
        assert ended(runtime, job.action_id).output["raw"] == "(rested())"


def test_start_sits_out_a_retry(opened, monkeypatch):
    def flaky():
        if os.environ.pop("OUTAGE", None):
            raise ConnectionError
        return "done"

    monkeypatch.setenv("OUTAGE", "yes")
    job = opened(Entry(flow_of(flaky), policy=Policy(retry=Retry(first_delay=0.2)))).start("target")
    assert (job.output["raw"], job.attempt) == ("done", 2)
