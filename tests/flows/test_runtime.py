"""`Runtime`, from a script, an event loop and several processes."""

import asyncio
import json
import os
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
from crewai.flow.flow import Flow, listen, start

from crewledger.flows import Conflict, InvalidRequest, Runtime, UnknownId, effect, resumable
from crewledger.flows.testing import ScriptedModel
from crewledger.flows.testing.processes import each_in_clean_process, in_clean_process
from crewledger.receipts import IncompatibleStore
from support.lab import JOB


def two_effects(perform):
    act = effect(perform)

    @resumable
    class TwoEffects(Flow):
        @start()
        def first(self):
            self.state["first"] = act("a")

        @listen(first)
        def second(self):
            act("b")
            return {"done": self.state["first"]}

    return TwoEffects


def write_down(name):
    with open("effects", "a") as file:
        file.write(name)
    return name


@pytest.fixture
def done():
    return []


@pytest.fixture
def runtime(tmp_path, done):
    with Runtime({"flow": two_effects(lambda name: done.append(name) or name)}, tmp_path / "state") as opened:
        yield opened


def test_start_is_idempotent_on_its_trimmed_action_id(runtime, done):
    job = runtime.start(" flow ", {"n": 1}, action_id=" a ")

    assert (job.action_id, job.status, json.loads(job.output["raw"])) == ("a", "completed", {"done": "a"})
    assert runtime.start("flow", {"n": 1}, action_id="a") == runtime.resume(f" {job.state_id}\n") == job
    with pytest.raises(Conflict):
        runtime.start("flow", {"n": 2}, action_id="a")
    assert done == ["a", "b"]


def test_a_fork_is_a_new_lineage_that_redoes_only_what_it_is_asked_to(runtime, done):
    job = runtime.start("flow")
    whole = runtime.fork(job.action_id)
    assert done == ["a", "b"]
    part = runtime.fork(job.state_id, from_step=" second ")

    assert done == ["a", "b", "b"]
    assert [each.state_id for each in runtime.list()] == [part.state_id, whole.state_id, job.state_id]
    assert [each.state_id for each in runtime.list(before=part.action_id, limit=1)] == [whole.state_id]
    seen = runtime.inspect(part.action_id)
    assert seen.state == {"id": part.state_id, "first": "a"}
    assert [(entry.name, entry.replayed) for entry in seen.timeline if entry.kind == "step"] == [
        ("first", True),
        ("second", False),
    ]
    assert sorted(receipt.result or "" for receipt in seen.receipts) == ["a", "b"]


@pytest.mark.parametrize("method", ["resume", "recover", "fork", "inspect", "cancel"])
@pytest.mark.parametrize("job_id", ["nobody", " ", "\0"])
def test_an_unknown_id_is_a_lookup_error(runtime, method, job_id):
    with pytest.raises(LookupError) as refusal:
        getattr(runtime, method)(job_id)
    assert isinstance(refusal.value, UnknownId)
    assert runtime.list() == []


@pytest.mark.parametrize(
    "bad", [*({"timeout_ms": value} for value in (0, -1, 1.5, True, "1", 10**30)), {"inputs": []}, {"action_id": " "}]
)
def test_a_bad_request_stores_nothing(runtime, bad):
    with pytest.raises(InvalidRequest):
        runtime.start("flow", **bad)
    assert runtime.list() == []


@pytest.mark.parametrize("method", ["resume", "fork", "inspect"])
def test_state_of_another_schema_version_is_refused_by_name(runtime, tmp_path, method):
    job = runtime.start("flow")
    with closing(sqlite3.connect(tmp_path / "state" / "flow-state.sqlite3")) as database, database:
        database.execute("UPDATE flow_states SET state_json = json_set(state_json, '$.schema_version', 9)")

    with pytest.raises(IncompatibleStore, match="schema version 9"):
        getattr(runtime, method)(job.state_id)


def test_jobs_run_side_by_side_from_an_event_loop_and_the_sync_form_works_there_too(tmp_path):
    # More than a default executor has threads.
    together = threading.Barrier(34)

    async def main():
        registry = {"meet": two_effects(lambda _: together.wait(120)), "plain": two_effects(lambda name: name)}
        async with Runtime(registry, tmp_path / "state") as runtime:
            jobs = await asyncio.gather(*(runtime.start_async("meet") for _ in range(together.parties)))
            return [*jobs, runtime.start("plain"), await runtime.inspect_async(jobs[0].state_id)]

    assert {job.status for job in asyncio.run(main())} == {"completed"}


def stopped():
    """Wait, inside a call, until its job has been told to stop."""
    from crewledger.flows.engine.scopes.scope import current_scope

    control = current_scope.get().run.control
    with control.changed:
        control.changed.wait_for(lambda: control.halt)


def test_cancelling_the_task_lets_the_effect_finish_and_begins_no_other(tmp_path, done):
    entered = threading.Event()

    def perform(name):
        if name == "a":
            entered.set()
            stopped()
        done.append(name)

    async def main():
        with Runtime({"flow": two_effects(perform)}, tmp_path / "state") as runtime:
            task = asyncio.create_task(runtime.start_async("flow", action_id="a"))
            await asyncio.to_thread(entered.wait)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            job = await runtime.recover_async("a")
            assert (job.status, job.error.type, job.uncertain_outcome, done) == ("failed", "Interrupted", False, ["a"])
            return await runtime.resume_async("a")

    assert asyncio.run(main()).status == "completed"
    assert done == ["a", "b"]


def test_ctrl_c_stops_the_job_and_a_resume_finishes_it(tmp_path):
    def script():
        def perform(name):
            if name == "a":
                os.kill(os.getpid(), signal.SIGINT)
                stopped()
            done.append(name)

        done = []
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Runtime({"flow": two_effects(perform)}, tmp_path / "state") as runtime:
            try:
                runtime.start("flow", action_id="a")
            except KeyboardInterrupt:
                return runtime.recover("a").error.type, done.copy(), runtime.resume("a").status, done

    assert in_clean_process(script) == ("Interrupted", ["a"], "completed", ["a", "b"])


def test_a_timeout_abandons_a_model_call(tmp_path):
    released = threading.Event()

    class Asks(Flow):
        @start()
        def ask(self):
            return ScriptedModel(lambda _: released.wait() and "late").call("?")

    with Runtime({"flow": Asks}, tmp_path / "state") as runtime:
        job = runtime.start("flow", timeout_ms=500)
        released.set()

    assert (job.status, job.error.type) == ("failed", "TimeoutError")


def test_another_runtime_can_cancel_a_job(tmp_path, done):
    entered = threading.Event()
    registry = {"flow": two_effects(lambda name: (entered.set(), stopped(), done.append(name)))}
    with (
        Runtime(registry, tmp_path / "s") as one,
        Runtime(registry, tmp_path / "s") as two,
        ThreadPoolExecutor() as pool,
    ):
        running = pool.submit(one.start, "flow", action_id="a")
        entered.wait()

        assert two.cancel("a", "enough").status == running.result().status == "cancelled"
    assert done == ["a"]


def start_in(folder, action_id):
    os.chdir(folder)
    with Runtime({"flow": two_effects(write_down)}, "state") as runtime:
        job = runtime.start("flow", action_id=action_id)
    return job.action_id, job.state_id, job.status


def test_processes_that_share_a_directory_run_each_job_once(tmp_path):
    results = {result for _, result in each_in_clean_process(partial(start_in, tmp_path), "xxxyyy", workers=6)}

    assert sorted((action_id, status) for action_id, _, status in results) == [("x", "completed"), ("y", "completed")]
    assert sorted((tmp_path / "effects").read_text()) == ["a", "a", "b", "b"]


@pytest.mark.parametrize(
    ("point", "phase", "effects"), [("after-receipt", "done", "ab"), ("after-effect", "needs_review", "a")]
)
def test_an_action_id_used_again_after_a_crash_goes_on_only_if_that_is_safe(lab, point, phase, effects):
    lab.start(lambda: two_effects(write_down)(), kill=point)
    assert lab.then(lambda runtime: runtime.inspect(JOB)).interrupted

    job = lab.then(lambda runtime: runtime.start("target", action_id=JOB))

    assert (job.phase, (lab.folder / "effects").read_text()) == (phase, effects)


def test_jobs_can_be_read_without_their_code(runtime, tmp_path):
    job = runtime.start("flow")

    with Runtime({}, tmp_path / "state") as reader:
        assert reader.inspect(job.state_id).output == job.output
        assert [each.state_id for each in reader.list(crew_id=" flow ")] == [job.state_id]
        with pytest.raises(UnknownId, match="the registry has none"):
            reader.fork(job.state_id)


def test_arguments_of_the_wrong_type_are_refused_by_name(runtime):
    with pytest.raises(InvalidRequest, match="limit"):
        runtime.list(limit="3")
    with pytest.raises(InvalidRequest, match="receipt"):
        runtime.resolve(None, "applied")
