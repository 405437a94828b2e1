"""A fork keeps finished work, and past `from_step` does it anew."""

import asyncio

import pytest
from crewai.flow.flow import Flow, and_, listen, start

from crewledger.flows import InvalidRequest, effect
from crewledger.flows.testing import ScriptedModel, happened
from support.lab import JOB, answer, first_time
from support.shapes.flows import Books, parallel_steps_and_join, post, router_loop
from support.shapes.parts import bank, clerk, crew_of, pays


class Order(Flow[Books]):
    @start()
    def reserve(self):
        self.state.log.append(bank().run(name=ScriptedModel("stock").call("What?")))

    @listen(reserve)
    def charge(self):
        self.state.log.append(bank(declare=effect(operation_id="order-1")).run(name="card"))
        self.state.log.append(bank().run(name="mail"))

    @listen(charge)
    def report(self):
        happened("reported")
        return f"{self.state.id}: {', '.join(self.state.log)}"


def fork(lab, **options):
    return lab.then(lambda runtime: runtime.fork(JOB, **options))


def test_a_fork_of_a_killed_job_repeats_no_effect(lab):
    lab.start(Order, kill="after-receipt:pay(name='mail')")
    job = fork(lab)

    assert answer(job) == f"{job.state_id}: paid stock, paid card, paid mail"
    assert (job.forked_from, lab.asked, lab.happened) == (JOB, 1, ["stock", "card", "mail", "reported"])


def test_past_from_step_only_effects_without_a_business_key_happen_again(lab):
    source = lab.start(Order)
    lab.then(lambda runtime: runtime.fork(JOB, action_id="again", from_step="charge"), kill="after-receipt", nth=2)
    job = lab.then(lambda runtime: runtime.resume("again"))

    assert answer(job) == f"{job.state_id}: paid stock, paid card, paid mail"
    assert job.state_id != source.state_id
    assert lab.happened == ["stock", "card", "mail", "reported", "mail", "reported"]
    with pytest.raises(InvalidRequest, match="it reached: reserve, charge, report"):
        fork(lab, from_step="ship")


def test_from_step_may_name_a_task(lab):
    lab.start(lambda: crew_of(clerk({"First": pays("a"), "Second": pays("b")}, bank()), "First.", "Second."))
    job = fork(lab, from_step="task 2")

    assert [each["raw"] for each in job.output["tasks_output"]] == ["paid a", "paid b"]
    assert (lab.happened, lab.asked) == (["a", "b", "b"], 6)


def test_a_pass_of_a_loop_is_named_by_its_row(lab):
    first = next(row for row in lab.start(router_loop).timeline if row.name == "decide")

    assert answer(fork(lab, from_row=first.id)) == "sent x sent x sent x"
    assert len(lab.facts("left")) == 3 + 2


def test_a_step_that_ran_beside_from_step_keeps_its_effects(lab):
    lab.start(parallel_steps_and_join)

    assert answer(fork(lab, from_step="right")) == "2 sent b posted c"
    assert sorted(effect.split("'")[1] for effect in lab.facts("left")) == list("abccdd")


class LeftEndsLast(Flow):
    @start()
    def begin(self):
        self.state["count"] = 0

    @listen(begin)
    async def left(self):
        await asyncio.sleep(0)
        self.state["count"] += 1

    @listen(begin)
    async def right(self):
        self.state["count"] += 1

    @listen(and_(left, right))
    def join(self):
        return str(self.state["count"])


def test_a_kept_step_does_not_bring_back_what_the_step_that_is_redone_had_counted(lab):
    assert answer(lab.start(LeftEndsLast)) == "2"

    assert answer(fork(lab, from_step="right")) == "2"


class OneSideFails(Flow[Books]):
    def __init__(self):
        super().__init__()
        self.posted = asyncio.Event()

    @start()
    async def shaky(self):
        await self.posted.wait()
        self.state.passes += 1
        if first_time("failure"):
            raise ConnectionError

    @start()
    async def sound(self):
        self.state.log.append(await post("a"))
        self.posted.set()

    @listen(and_(shaky, sound))
    def report(self):
        return f"{self.state.passes} {self.state.log}"


@pytest.mark.parametrize("resumed", [False, True], ids=["failed", "tried twice"])
def test_so_does_one_beside_a_step_that_failed(lab, resumed):
    assert lab.start(OneSideFails).status == "failed"
    if resumed:
        assert answer(lab.resume()) == "1 ['posted a']"

    assert answer(fork(lab, from_step="shaky")) == "1 ['posted a']"
    assert lab.facts("left") == ["post(name='a')"]
