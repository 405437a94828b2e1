"""Hooks that a job registers act in that job, once."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from crewai import hooks
from crewai.hooks.dispatch import InterceptionPoint, get_global_hook_list, on
from crewai.project import CrewBase, after_kickoff, crew

from crewledger.flows import Runtime
from support.lab import answer
from support.shapes.parts import clerk, crew_of, one_step, pays


@pytest.fixture(autouse=True)
def no_hooks_are_left():
    yield
    for point in InterceptionPoint:
        del get_global_hook_list(point)[:]


def plain():
    return crew_of(clerk(pays("a")))


def stamp(context):
    return f"{context.tool_result}!"


@CrewBase
class Stamped:
    agents_config = tasks_config = None

    @hooks.after_tool_call
    def after_tool(self, context):
        return stamp(context)

    @hooks.after_llm_call(agents=["clerk"])
    def after_model(self, context):
        return f"{context.response}?"

    @on(InterceptionPoint.OUTPUT)
    def on_output(self, context):
        context.payload.raw += "."

    @crew
    def crew(self):
        return plain()


def answers(tmp_path, registry, *names):
    with Runtime(registry, tmp_path / "state") as runtime:
        return [answer(runtime.start(name)) for name in names]


@pytest.mark.parametrize(
    "target",
    [Stamped, one_step(lambda _: Stamped().crew().kickoff().raw), functools.cache(lambda: Stamped().crew())],
    ids=["class", "in a step", "cached"],
)
def test_the_hooks_of_a_crew_class_neither_pile_up_nor_reach_other_crews(tmp_path, target):
    given = answers(tmp_path, {"own": target, "other": plain}, "own", "other", "own", "own")

    assert given == ["paid a!?.", "paid a", "paid a!?.", "paid a!?."]
    assert len(get_global_hook_list(InterceptionPoint.OUTPUT)) == 1


def test_jobs_side_by_side_neither_share_their_hooks_nor_clear_each_others(tmp_path):
    built, cleared = threading.Barrier(3, timeout=60), threading.Barrier(3, timeout=60)

    def work(flow):
        own = Stamped().crew()
        built.wait()
        if flow.state["clear"]:
            hooks.clear_all_global_hooks()
        cleared.wait()
        return own.kickoff().raw

    with Runtime({"own": one_step(work)}, tmp_path / "state") as runtime, ThreadPoolExecutor(3) as pool:
        jobs = list(pool.map(lambda clear: runtime.start("own", {"clear": clear}), [False, False, True]))

    assert [answer(job).rstrip(".") for job in jobs] == ["paid a!?", "paid a!?", "paid a"]


def test_a_hook_that_a_factory_registers_each_time_acts_once(tmp_path):
    def factory():
        hooks.register_after_tool_call_hook(lambda context: stamp(context))
        return plain()

    assert answers(tmp_path, {"own": factory}, "own", "own", "own") == ["paid a!"] * 3


def test_a_global_hook_that_one_job_registers_stays_until_it_is_unregistered(tmp_path):
    def importing():
        hooks.register_after_tool_call_hook(stamp)
        return plain()

    registry = {"first": importing, "other": plain}
    assert answers(tmp_path, registry, "first", "other") == ["paid a!"] * 2
    assert hooks.unregister_after_tool_call_hook(stamp)
    assert answers(tmp_path, registry, "other") == ["paid a"]


def test_each_item_of_a_batch_has_the_hooks_of_its_own_instance(tmp_path):
    with Runtime({"own": Stamped}, tmp_path / "state") as runtime:
        job = runtime.start("own", {"inputs": [{}, {}, {}]}, operation="batch_run")

    assert [result["raw"] for result in job.output["results"]] == ["paid a!?."] * 3


def test_a_crew_that_its_class_has_built_already_keeps_its_kickoff_hooks(tmp_path):
    @CrewBase
    class Signed:
        agents_config = tasks_config = None

        @after_kickoff
        def sign(self, output):
            output.raw += ", signed"
            return output

        @crew
        def crew(self):
            return plain()

    assert answers(tmp_path, {"own": Signed().crew()}, "own", "own") == ["paid a, signed"] * 2
