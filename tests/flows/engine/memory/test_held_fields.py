"""Tools that keep data in fields of their own, and the objects that a callback changes."""

import asyncio
import json
import sqlite3
import threading
from typing import Any

import pytest
from crewai import Crew
from crewai.flow.flow import Flow, listen, start
from crewai.tools import BaseTool, tool
from pydantic import PrivateAttr

from crewledger.flows import Runtime, read_only, resumable
from crewledger.flows.testing import ScriptedModel, call, happened
from support.lab import answer, first_time, stop
from support.shapes.parts import clerk, crew_of, one_step, pays, send, task


class Cart(BaseTool):
    name: str = "pay"
    description: str = "Add to the cart."
    items: Any = None
    _calls: int = PrivateAttr(0)

    def __init__(self, items=None):
        super().__init__(items=[] if items is None else items)
        self._undeclared = ""

    def _run(self, name: str) -> str:
        self.items.append(name)
        self._calls += 1
        self._undeclared += name
        return f"{self._calls} {''.join(self.items)} {self._undeclared}"


@pytest.mark.parametrize("kill", ["after-receipt", "before-model"])
def test_a_tool_goes_on_from_what_its_finished_calls_left_in_it(lab, kill):
    lab.start(lambda: crew_of(clerk(pays(*"abc"), Cart())), kill=kill, nth=2)

    assert answer(lab.recover()) == "1 a a, 2 ab ab, 3 abc abc"


def test_what_an_effect_wrote_before_it_was_cut_short_is_named_though_it_is_resolved(lab):
    lab.start(lambda: crew_of(clerk(pays(*"ab"), Cart())), kill="after-effect")
    job = lab.recover_with_review()

    assert "it may have changed before it was cut short" in stop(job)
    assert answer(lab.resume()) == "1 a a, 1 b b"


class Desk:
    tickets = 0

    def pay(self, name: str) -> str:
        """Open a ticket."""
        self.tickets += 1
        return f"{name}{self.tickets}"


def test_so_does_the_object_of_a_method_that_was_made_a_tool(lab):
    lab.start(lambda: crew_of(clerk(pays("a", "b"), tool("pay")(Desk().pay))), kill="after-receipt")

    assert answer(lab.recover()) == "a1, b2"


shared = Cart()


@resumable
class Shopping(Flow):
    def __init__(self):
        super().__init__()
        self.clerk = clerk(pays("a"), Cart())

    @start()
    def choose(self):
        self.clerk.tools[0].items.append("+")
        crew_of(self.clerk).kickoff()
        shared.run(name="x")
        shared.items.clear()

    @listen(choose)
    def order(self):
        send("ready")
        return [self.clerk.tools[0].run(name="b"), shared.run(name="y")]


def test_a_skipped_step_leaves_the_tools_of_its_flow_and_its_module_as_it_did(lab):
    lab.start(Shopping, kill="after-receipt:send")

    assert json.loads(answer(lab.recover())) == ["2 +ab ab", "2 y xy"]


def test_a_skipped_callback_leaves_a_tool_as_it_did(lab):
    def target():
        cart = Cart()
        crew = crew_of(clerk(pays("a"), cart))
        crew.before_kickoff_callbacks = [lambda inputs: cart.items.append("+") or inputs]
        return crew

    lab.start(target, kill="before-model")

    assert answer(lab.recover()) == "1 +a a"


class Collector:
    def __init__(self):
        self.answers = []

    def add(self, output):
        self.answers.append(output.raw)

    def report(self, result):
        result.raw = " ".join(self.answers)
        return result


def test_a_skipped_callback_leaves_its_object_and_the_tasks_and_agents_that_it_steered(lab):
    def target():
        def repeat(messages):
            return "+".join(word for word in ("first", "Hurried") if word in str(messages)) or "first"

        agent, collector = clerk([repeat]), Collector()
        later = task(agent, "Go on from", context=[])

        def steer(output):
            later.description += f" {output.raw}"
            agent.backstory = "Hurried"

        tasks = [task(agent, callback=steer), later]
        return Crew(
            agents=[agent], tasks=tasks, task_callback=collector.add, after_kickoff_callbacks=[collector.report]
        )

    lab.start(target, kill="before-model", nth=2)

    assert answer(lab.recover()) == "first first+Hurried"


def with_another_model(also):
    def target():
        crew = crew_of(agent := clerk("old"))
        crew.before_kickoff_callbacks = [lambda inputs: also() or setattr(agent, "llm", ScriptedModel("new")) or inputs]
        return crew

    return target


def test_a_callback_that_gave_an_agent_another_model_is_run_again(lab):
    lab.start(with_another_model(lambda: None), kill="before-model")

    assert answer(lab.recover()) == "new"


def test_one_that_also_had_contact_is_named(lab):
    lab.start(with_another_model(lambda: happened("asked which")), kill="before-model")

    assert "it left agent.llm, which holds a ScriptedModel" in stop(lab.recover())


def test_calls_that_ran_side_by_side_each_leave_their_part(lab):
    async def work(_):
        a_has_written, b_is_recorded = threading.Event(), threading.Event()

        @read_only
        class Slow(Cart):
            def _run(self, name: str) -> str:
                self.items.append(name)
                a_has_written.set()
                if name == "a":
                    b_is_recorded.wait()
                return name

        def b():
            a_has_written.wait(60 if lab_is_new else 0)
            cart.run(name="b")
            b_is_recorded.set()

        cart, lab_is_new = Slow(), first_time("attempt")
        await asyncio.gather(asyncio.to_thread(cart.run, name="a"), asyncio.to_thread(b))
        return cart.items

    lab.start(lambda: one_step(work)(), kill="after-step")

    assert json.loads(answer(lab.recover())) == ["a", "b"]


@pytest.mark.parametrize("share", ["the tool", "its list"])
def test_replay_undoes_nothing_that_another_job_has_left_in_a_shared_tool(tmp_path, share):
    cart = Cart()

    def work(flow):
        return (cart if share == "the tool" else Cart(cart.items)).run(name=flow.state["name"])

    def crew():
        return crew_of(clerk(pays("a"), cart if share == "the tool" else Cart(cart.items)))

    with Runtime({"flow": one_step(work), "crew": crew}, tmp_path) as runtime:
        jobs = [runtime.start("crew"), runtime.start("flow", {"name": "b"}), runtime.start("flow", {"name": "c"})]
        forks = [runtime.fork(job.action_id) for job in jobs]

    assert [answer(fork) for fork in forks] == [answer(job) for job in jobs]
    assert (cart.items, cart._calls) == (["a", "b", "c"], 3 if share == "the tool" else 0)


class Lazy(BaseTool):
    name: str = "pay"
    description: str = "Look something up."
    make: Any
    calls: int = 0
    _made: Any = None
    _ready: bool = False

    def _run(self, name: str) -> str:
        if not self._ready:
            self._made, self._ready = self.make(), True
        self.calls += 1
        happened(name)
        return f"{self.calls} {type(self._made).__name__}"


def test_a_connection_that_a_tool_opened_is_left_for_it_to_open_again(lab):
    connect = lambda: sqlite3.connect(":memory:")  # noqa: E731
    lab.start(lambda: crew_of(clerk(pays("a", "b"), Lazy(make=connect))), kill="after-receipt")

    assert answer(lab.recover()) == "1 Connection, 2 Connection"


def test_any_other_value_that_cannot_be_stored_is_named_and_a_resume_goes_on_without_it(lab):
    pages = lambda: (page for page in range(9))  # noqa: E731
    lab.start(lambda: crew_of(clerk(pays("a", "b"), Lazy(make=pages))), kill="after-receipt")

    assert stop(lab.recover()).startswith("UnstorableValue: effect 'pay' cannot be replayed: it left Lazy._made")
    assert answer(lab.resume()) == "1 generator, 2 generator"
    assert lab.facts("left") == ["pay(name='a')", "pay(name='b')"]


def test_a_provider_key_that_a_tool_keeps_is_not_stored(lab):
    def target():
        llm = ScriptedModel([call("pay", name="a"), call("pay", name="b"), "{results}"])
        llm.api_key = "sk-never-stored"
        return crew_of(clerk(llm, Lazy(make=lambda: llm.api_key)))

    lab.start(target, kill="after-receipt")

    assert answer(lab.recover()) == "1 str, 2 str"
    assert not any(b"never-stored" in file.read_bytes() for file in (lab.folder / "state").iterdir() if file.is_file())
