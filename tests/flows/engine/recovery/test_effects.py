"""What becomes of each kind of work when it is cut short."""

import asyncio
import contextvars
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from crewai.flow.flow import Flow, listen, start
from crewai.tools import BaseTool, tool
from pydantic import BaseModel, ValidationError

from crewledger.flows import Conflict, Entry, effect, idempotency_key, read_only
from crewledger.flows.testing import ScriptedModel, call, happened
from crewledger.receipts import NotApplied, OutcomeUncertain
from support.lab import JOB, answer, die, first_time, stop
from support.ordinary import on_a_background_thread
from support.shapes.crews import Payer
from support.shapes.parts import bank, clerk, crew_of, one_step, pays, raises, send


def dies_once(_):
    if first_time("death"):
        die()


def resolve_and_resume(outcome, result=None):
    def act(runtime):
        [doubt] = runtime.inspect(JOB).uncertain_effects
        runtime.resolve(doubt.receipt_id, outcome, result)
        return runtime.resume(JOB)

    return act


@pytest.mark.parametrize(
    ("outcome", "said", "times"), [("applied", "on the statement", 1), ("not_applied", "paid a", 2)]
)
def test_a_tool_cut_short_is_uncertain_until_resolved(lab, outcome, said, times):
    lab.start(lambda: crew_of(clerk(pays("a"), bank(dies_once))), kill="by itself")
    job = lab.recover()

    assert stop(job).startswith("OutcomeUncertain: the effect 'pay'")
    assert job.uncertain_outcome
    for act in (lambda runtime: runtime.resume(JOB), lambda runtime: runtime.fork(JOB)):
        with pytest.raises(Conflict, match="resolve it"):
            lab.then(act)
    job = lab.then(resolve_and_resume(outcome, "on the statement"))
    assert (answer(job), job.uncertain_effects, lab.happened, lab.asked) == (said, [], ["a"] * times, 2)


@pytest.mark.parametrize(("kill", "said"), [("after-effect", "found a"), ("after-intent", "paid a")])
def test_reconcile_is_asked_first(lab, kill, said):
    def find(name):
        return f"found {name}" if Path(name).exists() else raises(NotApplied())()

    lab.start(lambda: crew_of(clerk(pays("a"), bank(lambda n: Path(n).touch(), effect(reconcile=find)))), kill=kill)

    assert (answer(lab.recover()), lab.happened) == (said, ["a"])


def test_a_reconcile_that_cannot_tell_leaves_the_effect_uncertain(lab):
    declare = effect(reconcile=lambda name: raises(ConnectionError())())
    lab.start(lambda: crew_of(clerk(pays("a"), bank(declare=declare))), kill="after-effect")

    assert stop(lab.recover()).startswith("OutcomeUncertain")
    assert lab.happened == ["a"]


def test_an_idempotent_effect_is_called_again_with_the_same_key(lab):
    keyed = lambda: bank(lambda _: happened(idempotency_key()), effect(idempotent=True))  # noqa: E731
    lab.start(lambda: crew_of(clerk(pays("a", "a"), keyed())), kill="after-effect")

    assert answer(lab.recover()) == "paid a, paid a"
    first, repeat, second = lab.happened[1::2]
    assert first == repeat != second


@read_only
class Viewer(BaseTool):
    name: str = "pay"
    description: str = "Look at a payment."

    def _run(self, name: str) -> str:
        return f"paid {name}"


class ViewerThatWrites(Viewer):
    def _run(self, name: str) -> str:
        return name


def test_a_subclass_with_its_own_body_does_not_inherit_read_only(lab):
    lab.start(lambda: crew_of(clerk(pays("a"), ViewerThatWrites())), kill="after-effect")

    assert stop(lab.recover()).startswith("OutcomeUncertain")


READERS = {
    "class": lambda: crew_of(clerk(pays("a"), Viewer())),
    "function": lambda: crew_of(clerk(pays("a"), bank(declare=read_only))),
    "object": lambda: crew_of(clerk(pays("a"), read_only(Payer()))),
    "entry": Entry(lambda: crew_of(clerk(pays("a"), Payer())), read_only=["Payer"]),
}


@pytest.mark.parametrize("declared", READERS)
def test_a_read_cut_short_is_made_again(lab, declared):
    lab.start(READERS[declared], kill="after-read")
    job = lab.recover()

    assert (answer(job), job.receipts, lab.asked) == ("paid a", [], 2)


def test_a_business_key_holds_whatever_the_order_of_the_arguments_and_across_jobs(lab):
    def target():
        @tool("mail")
        @effect(operation_id=lambda to, fields: f"mail:{to}")
        def mail(to: str, fields: dict) -> str:
            """Send mail."""
            happened(to)
            return "sent"

        same = [call("mail", to="x", fields={"a": 1, "b": 2}), call("mail", fields={"b": 2, "a": 1}, to="x")]
        return crew_of(clerk([*same, call("mail", to="x", fields={}), "{results}"], mail))

    lab.start(target, kill="after-receipt")
    said = answer(lab.recover())

    assert said.startswith("sent, sent, Error executing tool: operation 'mail:x' is bound to another payload")
    assert answer(lab.then(lambda runtime: runtime.start("target"))) == said
    assert lab.happened == ["x"]


def test_a_read_after_a_write_is_fresh(lab):
    def target():
        @tool("balance")
        @read_only
        def balance() -> str:
            """Read the balance."""
            return "0" if Path("a").exists() else "100"

        script = [call("balance"), call("pay", name="a"), call("balance"), "{results}"]
        return crew_of(clerk(script, balance, bank(lambda name: Path(name).touch())))

    lab.start(target, kill="after-receipt")

    assert answer(lab.recover()) == "100, paid a, 0"


class Plain(Flow):
    @start()
    def first(self):
        happened("first")

    @listen(first)
    def second(self):
        happened("second")
        return bank().run(name="a")


def test_a_plain_step_is_entered_again_only_on_request(lab):
    lab.start(Plain, kill="after-receipt")
    job = lab.recover()

    assert stop(job).startswith("Interrupted: interrupted in step 'second'")
    assert (job.uncertain_outcome, lab.happened) == (True, ["first", "second", "a"])
    [entry] = [entry for entry in job.timeline if entry.remedy and entry.kind == "step"]
    assert (entry.name, entry.contact) == ("second", "second")
    assert "@effect" in entry.remedy and entry.remedy in stop(job)
    assert answer(lab.resume()) == "paid a"
    assert lab.happened == ["first", "second", "a", "second"]


def test_a_plain_step_without_contact_goes_on_by_itself(lab):
    class Quiet(Flow):
        @start()
        def work(self):
            return bank().run(name="a")

    lab.start(Quiet, kill="after-receipt")

    assert (answer(lab.recover()), lab.happened) == ("paid a", ["a"])


def test_a_finished_callback_is_not_run_again(lab):
    lab.start(lambda: crew_of(clerk(pays("a")), callback=lambda _: happened("told")), kill="before-settle")

    assert (answer(lab.recover()), lab.happened) == ("paid a", ["told"])


def test_an_effect_that_failed_its_step_stops_the_job_until_it_is_resolved(lab):
    lab.start(lambda: one_step(lambda _: bank(raises(TimeoutError())).run(name="a"))(), kill="before-settle")

    assert "may or may not have happened" in stop(lab.recover())
    assert answer(lab.then(resolve_and_resume("applied", "seen"))) == "seen"
    assert lab.happened == ["a"]


@pytest.mark.parametrize(("idempotent", "times"), [(False, 1), (True, 2)])
def test_resolving_an_effect_takes_it_off_every_job_that_lists_it(lab, idempotent, times):
    def keyed():
        declare = effect(operation_id="order-1", idempotent=idempotent)
        return crew_of(clerk(pays("a"), bank(raises(TimeoutError()), declare)))

    def act(runtime):
        runtime.start("target", action_id="second")
        before = [runtime.inspect(name).uncertain_effects for name in (JOB, "second")]
        runtime.resolve(before[0][0].receipt_id, "applied")
        return before, [runtime.inspect(name).uncertain_effects for name in (JOB, "second")]

    lab.start(keyed)
    (first, second), after = lab.then(act)

    assert (len(first), second, after, lab.happened) == (1, first, [[], []], ["a"] * times)


def test_an_effect_that_was_cancelled_is_not_performed_by_a_retry(lab):
    async def work(_):
        began = asyncio.Event()

        @effect
        async def charge():
            happened("charged")
            began.set()
            await asyncio.sleep(200 * first_time("wait"))

        trying = asyncio.create_task(charge())
        await began.wait()
        trying.cancel()
        await asyncio.wait([trying])
        try:
            await charge()
        except OutcomeUncertain:
            return "refused"

    job = lab.start(lambda: one_step(work)())

    assert (answer(job), lab.happened) == ("refused", ["charged"])
    assert [each.name for each in job.uncertain_effects] == ["charge"]


def on_a_thread(function, *args):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function, *args).result()


def test_an_effect_on_a_thread_outside_the_run_is_refused(lab):
    job = lab.start(lambda: one_step(lambda _: on_a_background_thread(effect(lambda: happened("sent"))))())

    assert (job.status, job.error.type, lab.happened) == ("failed", "NoRunInScope", [])


def test_a_thread_that_is_given_the_context_is_part_of_the_run(lab):
    work = lambda _: on_a_thread(contextvars.copy_context().run, bank().run, "a")  # noqa: E731
    lab.start(lambda: one_step(work)(), kill="after-step")

    assert (answer(lab.recover()), lab.happened) == ("paid a", ["a"])


def test_a_tool_on_a_thread_that_the_job_starts_is_recorded(lab):
    work = lambda _: on_a_thread(crew_of(clerk(pays("a"), bank())).kickoff).raw  # noqa: E731
    lab.start(lambda: one_step(work)(), kill="after-step")

    assert (answer(lab.recover()), lab.happened) == ("paid a", ["a"])


def test_a_tool_on_a_thread_outside_the_run_cannot_repeat_unnoticed(lab):
    work = lambda _: on_a_background_thread(crew_of(clerk(pays("a"), bank())).kickoff).raw  # noqa: E731
    lab.start(lambda: one_step(work)(), kill="after-step")

    assert "call the tool 'pay' with no receipt, on the background thread" in stop(lab.recover())
    assert lab.happened == ["a"]


class Amount(BaseModel):
    cents: int


class Refused(Exception):
    def __init__(self, *, details):
        super().__init__("refused")
        self.details = details


def test_a_replayed_error_is_caught_and_read_as_the_first_one_was(lab):
    def caught(kind, body):
        try:
            body()
        except kind as error:
            return error

    def work(_):
        invalid = caught(ValidationError, lambda: ScriptedModel([{"cents": "x"}]).call("Bill.", response_model=Amount))
        missing = caught(FileNotFoundError, read_only(lambda: Path("nowhere").read_text()))
        refused = caught(Refused, read_only(raises(Refused(details={"codes": [7]}))))
        seen = [invalid.errors()[0]["loc"], str(invalid), missing.errno, missing.filename, refused.details]
        return send(json.dumps(seen))

    lab.start(lambda: one_step(work)(), kill="after-receipt")
    seen = json.loads(answer(lab.recover()).removeprefix("sent "))

    assert [seen[0], *seen[2:]] == [["cents"], 2, "nowhere", {"codes": [7]}]


def test_a_part_of_an_error_that_was_not_stored_is_named_when_it_is_asked_for(lab):
    def work(_):
        try:
            read_only(httpx.Response(404, request=httpx.Request("GET", "/order")).raise_for_status)()
        except httpx.HTTPStatusError as error:
            return send(str(error.response.status_code))

    lab.start(lambda: one_step(work)(), kill="after-receipt")

    assert "the attribute 'response' of the HTTPStatusError" in stop(lab.recover())
