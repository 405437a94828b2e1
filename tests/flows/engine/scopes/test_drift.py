"""A run that is no longer the recorded one stops and says how. One that only looks different goes on."""

import asyncio
import threading
import time
import uuid
from datetime import datetime, timedelta
from unittest.mock import patch
from zoneinfo import ZoneInfo

import pytest
from crewai.flow.flow import Flow, listen, start

from crewledger.flows import effect, read_only, resumable
from crewledger.flows.engine.journal.index import Match
from crewledger.flows.engine.matching.prompts import fingerprint
from crewledger.flows.engine.scopes.order import pauses
from crewledger.flows.store.records import Record
from crewledger.flows.testing import ScriptedModel, call, happened
from support.lab import answer, die, first_time, stop
from support.shapes.parts import FunctionRunner, bank, clerk, crew_of, one_step, pays

THEN = datetime(2025, 1, 2, 3, 4, 5, 678)


def step(body):
    return lambda: one_step(lambda _: body())()


def pay(name):
    return bank().run(name=name)


def changing():
    return "first" if first_time("change") else "second"


DRIFTS = {
    "a generated id in a payload": (
        step(lambda: pay(str(uuid.uuid4()))),
        "'pay' in step 'work' was called with other arguments than the recorded ones (the argument 'name' differs)",
    ),
    "another effect": (
        step(lambda: pay("a") if first_time("edit") else effect(lambda: happened("b"))()),
        "step 'work' reached effect '<lambda>' where the journal has effect 'pay'",
    ),
    "a prompt": (
        lambda: crew_of(clerk(pays("a"), bank(), role=changing())),
        "the prompt of a model call in task 'task 1' is not the recorded one",
    ),
    "a task": (
        lambda: crew_of(clerk(pays("a"), bank()), changing()),
        "task 'task 1' in the job is not the recorded one (its description differs, and may hold data)",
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
        "the prompt of a model call in step 'work' is not the recorded one",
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
    lab.start(lambda: two_steps(f"{changing()}_name"), kill="after-receipt", nth=2)

    assert "reached step 'second_name' where the journal has step 'first_name'" in stop(lab.recover())
    assert lab.happened == ["a", "b"]


def test_a_call_that_had_not_begun_does_not_take_the_answer_of_one_like_it(lab):
    early, late = str(uuid.UUID(int=1)), str(uuid.UUID(int=2))

    async def work(_):
        first = first_time("attempt")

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
            if not first:
                await asyncio.sleep(0.5)
            paid = pay("late")
            done.set()
            return paid

        return " ".join(await asyncio.gather(early(), late()))

    lab.start(lambda: one_step(work)(), kill="by itself")

    assert (answer(lab.recover()), lab.happened) == ("paid early paid late", ["late", "early"])


def test_a_job_that_never_comes_to_rest_stops_in_the_end(lab):
    def work():
        pauses.GIVE_UP_SECONDS = 0.2
        threading.Thread(target=time.sleep, args=(200,), daemon=True).start()
        return pay(changing())

    lab.start(step(work), kill="after-receipt")

    assert "called with other arguments" in stop(lab.recover())


def match(recorded, asked, *, later_by=timedelta(days=40, hours=5, minutes=7), written_in=2):
    """Each prompt is a function of the time at which it is made."""
    marks = []
    for prompt, now in ((recorded, THEN), (asked, THEN + later_by)):
        with patch("time.time", now.timestamp):
            marks.append(fingerprint([prompt(now) if callable(prompt) else prompt]))
    record = Record(1, "model:#0", "model", "m", 1, 0.0, body={"exact": marks[0].exact}, format=written_in)
    return marks[1].match(record) if marks[0].loose == marks[1].loose else Match.NO


@pytest.mark.parametrize(
    "prompt",
    [
        *(datetime.isoformat, datetime.ctime, str, lambda now: str(now.timestamp())),
        lambda now: now.astimezone(ZoneInfo("Asia/Kolkata")).isoformat(),
        lambda now: f"{now:%A, %B %d, %Y at %I:%M %p}",
        lambda now: f"{now:report_%Y-%m-%d.md in %B %Y, %d.%m.%Y, %m/%d/%y, %a, %d %b %Y, %Y%m%d_%H%M%S}",
        lambda now: f"Current Date: {now:%Y-%m-%d}, due on {THEN:%Y-%m-%d} or 2019-03-01",
        lambda now: f"<function pay at 0x7f00{now.day:08}>",
    ],
)
def test_the_current_time_and_addresses_do_not_make_a_prompt_another(prompt):
    assert prompt(THEN) != prompt(THEN + timedelta(days=40, hours=5, minutes=7))
    assert match(prompt, prompt)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        *(("pay 100", "pay 1000"), ("12.50", "12.60"), ("order 20300102", "order 20300103"), ("May", "Mary")),
        *(("1.15.44", "9.99.99"), ("at 09:30", "at 10:30"), ("on 2019-03-01", "on 2019-03-02")),
        ("Current Date: 2019-03-01", "Current Date: 2019-03-02"),
        *((str(uuid.UUID(int=1)), str(uuid.UUID(int=2))), ("wallet at 0xdeadbeef01", "wallet at 0xdeadbeef02")),
        *((str, lambda now: str(now + timedelta(days=1))), (lambda now: str(now - timedelta(hours=1)), str)),
        (
            lambda now: f"{now} Current Date: {now:%Y-%m-%d} for a",
            lambda now: f"{now} Current Date: {now:%Y-%m-%d} for b",
        ),
    ],
)
def test_amounts_names_ids_and_dates_that_are_data_do(one, other):
    assert match(one, other) is Match.NO


def test_a_record_of_format_1_matches_as_it_did():
    assert match("on 2019-03-01", "on 2019-03-02", written_in=1)
