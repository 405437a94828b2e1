"""A run that is no longer the recorded one stops and says how. One that only looks different goes on."""

import asyncio
import time
import uuid
from types import SimpleNamespace

import pytest
from crewai.flow.flow import Flow, listen, start

from crewledger.flows import effect, read_only, resumable
from crewledger.flows.replay import run, scope
from crewledger.flows.replay.prompts import fingerprint
from crewledger.flows.testing import ScriptedModel, call, happened
from support.lab import answer, die, first_time, stop
from support.shapes.parts import FunctionRunner, bank, clerk, crew_of, one_step, pays


def impatient(build):
    """Shortens the wait for a call that is not going to come."""

    def target():
        scope.PATIENCE = 0.01
        return build()

    return target


def step(body):
    return impatient(lambda: one_step(lambda _: body())())


def pay(name):
    return bank().run(name=name)


def changing():
    return "first" if first_time("change") else "second"


DRIFTS = {
    "a generated id in a payload": (
        step(lambda: pay(str(uuid.uuid4()))),
        "effect 'pay' in step 'work' was called with other arguments",
    ),
    "another effect": (
        step(lambda: pay("a") if first_time("edit") else effect(lambda: happened("b"))()),
        "step 'work' reached effect '<lambda>' where the journal has effect 'pay'",
    ),
    "a prompt": (
        impatient(lambda: crew_of(clerk(pays("a"), bank(), role=changing()))),
        "the prompt of a model call in task 'task 1' is not the recorded one",
    ),
    "a task": (
        impatient(lambda: crew_of(clerk(pays("a"), bank()), changing())),
        "task 'task 1' in the job was called with other arguments",
    ),
    "the inputs of a nested crew": (
        step(lambda: crew_of(clerk(pays("a"), bank()), "{job}").kickoff({"job": changing()})),
        "crew 'crew' in step 'work' was called with other arguments",
    ),
    "a read with an effect inside": (
        step(lambda: read_only(lambda _: pay("a"))(changing())),
        "reached effect 'pay' where the journal has read",
    ),
    "a model call with an effect inside": (
        step(lambda: FunctionRunner([call("pay", name="a")]).call(changing(), available_functions={"pay": bank().run})),
        "reached effect 'pay' where the journal has model",
    ),
}


@pytest.mark.parametrize("change", DRIFTS)
def test_a_change_stops_the_job_and_is_named(lab, change):
    target, named = DRIFTS[change]
    lab.start(target, kill="after-receipt")
    reason = stop(lab.recover())

    assert reason.startswith("ReplayDrift")
    assert named in reason
    assert len(lab.happened) == 1


def test_the_job_goes_on_once_the_change_is_undone(lab):
    lab.start(original := step(lambda: pay("a")), kill="after-receipt")
    lab.target = step(lambda: pay("b"))
    assert stop(lab.recover()).startswith("ReplayDrift")
    lab.target = original

    assert (answer(lab.resume()), lab.happened) == ("paid a", ["a"])


def test_code_that_no_longer_asks_for_an_effect_is_accepted_only_on_request(lab):
    lab.start(step(lambda: pay("a") if first_time("edit") else "nothing to pay"), kill="after-receipt")

    assert "ended without reaching effect 'pay'" in stop(lab.recover())
    assert answer(lab.resume()) == "nothing to pay"


def two_steps(first_name):
    def first(self):
        return pay("a")

    def second(self):
        return pay("b")

    first.__name__ = first_name
    steps = {first_name: start()(first), "second": listen(first_name)(second), "__module__": __name__}
    return resumable(type(Flow)("Renamed", (Flow,), steps))()


def test_a_renamed_step_stops_the_job(lab):
    lab.start(impatient(lambda: two_steps(f"{changing()}_name")), kill="after-receipt", nth=2)

    assert "reached step 'second_name' where the journal has step 'first_name'" in stop(lab.recover())
    assert lab.happened == ["a", "b"]


def test_a_call_that_had_not_begun_does_not_take_the_answer_of_one_like_it(lab):
    early, late = str(uuid.UUID(int=1)), str(uuid.UUID(int=2))

    async def work(_):
        first = first_time("attempt")
        # The wait ends when the record is claimed, however slow the machine.
        scope.HEAD_START = 200

        async def ask(order, turn):
            await asyncio.sleep(200 * (first and order == late))
            for _ in range(turn):
                await asyncio.sleep(0)
            return await ScriptedModel(order).acall(f"Describe order {order}.")

        return " ".join(await asyncio.gather(ask(late, 0), ask(early, 5)))

    lab.start(lambda: one_step(work)(), kill="after-save:scripted")

    assert (answer(lab.recover()), lab.asked) == (f"{late} {early}", 2)


def test_a_worker_that_is_slow_to_reach_its_recorded_call_is_waited_for(lab):
    async def work(_):
        first, done = first_time("attempt"), asyncio.Event()

        async def wait_for_the_other():
            if first:
                await done.wait()
                die()

        async def early():
            await read_only(wait_for_the_other)()
            return await asyncio.to_thread(pay, "early")

        async def late():
            if first:
                # The journal says that this call came minutes after the other.
                run.time = SimpleNamespace(time=lambda: time.time() + 200)
            else:
                await asyncio.sleep(0.5)
            paid = pay("late")
            done.set()
            return paid

        return " ".join(await asyncio.gather(early(), late()))

    lab.start(impatient(lambda: one_step(work)()), kill="by itself")

    assert (answer(lab.recover()), lab.happened) == ("paid early paid late", ["late", "early"])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("on 2030-01-02T03:04:05.678+00:00", "on 2031-11-12T13:14:15Z"),
        ("Wednesday, January 2, 2030 at 3:04 PM", "Friday, March 1, 2030 at 11:15 AM"),
        ("Wed Jan  2 03:04:05 2030", "Fri Mar 15 13:04:05 2030"),
        ("report_2030-01-02.md in January 2030", "report_2030-02-03.md in February 2030"),
        (
            f"run_{uuid.UUID(int=1).hex} {uuid.UUID(int=10)}",
            f"run_{uuid.UUID(int=2).hex} {str(uuid.UUID(int=11)).upper()}",
        ),
        ("<function pay at 0x7f0000001000>", "<function pay at 0x7fabcdef2000>"),
    ],
)
def test_dates_and_generated_ids_do_not_make_a_prompt_another(one, other):
    assert fingerprint([one]).loose == fingerprint([other]).loose
    assert fingerprint([one]).exact != fingerprint([other]).exact


@pytest.mark.parametrize(
    ("one", "other"),
    [("pay 100", "pay 1000"), ("12.50", "12.60"), ("order 20300102", "order 20300103"), ("May", "Mary")],
)
def test_amounts_and_names_do(one, other):
    assert fingerprint([one]).loose != fingerprint([other]).loose
