"""CrewAI's own retries, and the failures that are tried again after an outage."""

from pathlib import Path

import pytest
from crewai import Crew

from crewledger.flows import effect, read_only, resumable
from crewledger.flows.store import model_requests
from crewledger.flows.testing import ScriptedModel, call, happened
from crewledger.receipts import NotApplied
from support.lab import answer, die, first_time, stop
from support.shapes.crews import delegates
from support.shapes.parts import bank, clerk, crew_of, one_step, pays, raises, task


def fails_once(then):
    return lambda _: raises(ConnectionError("provider down"))() if first_time("failure") else then


def while_down(then):
    """A turn of a model that is out of order until the file `up` exists."""
    return lambda _: then if Path("up").exists() else raises(ConnectionError("provider down"))()


@pytest.mark.parametrize("native", [True, False], ids=["native", "text"])
def test_a_task_retried_after_a_provider_error_pays_once(lab, native):
    script = [*pays(*"abcd")[:-1], fails_once("{results}")]
    lab.start(lambda: crew_of(clerk(script, bank(), native=native)), kill="before-settle")

    assert answer(lab.recover()) == "paid a, paid b, paid c, paid d"
    assert (lab.happened, lab.asked) == (list("abcd"), 6)


@pytest.mark.parametrize("error", [NotApplied("declined"), TimeoutError("no reply")], ids=["not applied", "uncertain"])
def test_a_retried_task_does_not_enter_a_tool_that_raised(lab, error):
    script = [call("pay", name="a"), fails_once("{results}")]
    job = lab.start(lambda: crew_of(clerk(script, bank(raises(error), effect(idempotent=True)))))

    assert str(error) in answer(job)
    assert lab.happened == ["a"]


@pytest.mark.parametrize("native", [True, False], ids=["native", "text"])
def test_the_error_of_a_tool_replays_and_stays_uncertain(lab, native):
    script = [call("pay", name="a"), call("pay", name="b"), call("pay", name="a"), "{results}"]
    tool = lambda: bank(lambda name: name == "a" and raises(TimeoutError("no reply from the bank"))())  # noqa: E731
    lab.start(lambda: crew_of(clerk(script, tool(), native=native)), kill="after-receipt:pay(name='b')")
    job = lab.recover()

    assert "no reply from the bank" in answer(job)
    assert "was not performed again" in answer(job)
    assert (lab.happened, lab.asked) == (["a", "b"], 4)
    assert [each.name for each in job.uncertain_effects] == [job.output["uncertain_effects"][0]["name"]] == ["pay"]


def test_not_applied_replays_and_lets_an_equal_call_through(lab):
    decline = lambda _: first_time("decline") and raises(NotApplied("declined"))()  # noqa: E731
    lab.start(lambda: crew_of(clerk(pays("a", "a"), bank(decline))), kill="before-settle")
    job = lab.recover()

    assert answer(job) == "Error executing tool: declined, paid a"
    assert (lab.happened, job.uncertain_effects) == (["a", "a"], [])


def rejects_once():
    return resumable(lambda output: (True, output) if "again" in output.raw else (False, "Say it again."))


def test_a_reworded_call_after_a_guardrail_waits_for_a_person(lab):
    script = {"Say it again": [call("pay", name="reworded"), "again"], "": pays("a")}
    lab.start(lambda: crew_of(clerk(script, bank()), guardrail=rejects_once()), kill="after-callback")

    assert stop(lab.recover()).startswith("RepeatedEffect: after a guardrail's rejection, task 'task 1' called 'pay'")
    assert lab.happened == ["a"]
    assert answer(lab.resume()) == "again"
    assert lab.happened == ["a", "reworded"]


def test_a_guardrails_retry_reads_afresh_and_lets_a_business_key_decide(lab):
    def target():
        look = bank(declare=read_only).model_copy(update={"name": "look"})
        keyed = bank(declare=effect(operation_id=lambda name: name))
        retry = [call("look", name="books"), call("pay", name="a"), call("pay", name="b"), "again"]
        return crew_of(clerk({"Say it again": retry, "": [*retry[:2], "once"]}, look, keyed), guardrail=rejects_once())

    lab.start(target, kill="after-callback")

    assert answer(lab.recover()) == "again"
    assert lab.happened == ["books", "a", "books", "b"]


def test_a_crew_that_failed_in_an_outage_goes_on_from_the_failure(lab):
    job = lab.start(lambda: crew_of(clerk([call("pay", name="a"), while_down("{results}")], bank())))
    assert (job.status, job.phase, job.error.type, job.uncertain_outcome) == (
        "failed",
        "done",
        "ConnectionError",
        False,
    )
    (lab.folder / "up").touch()
    job = lab.resume()

    assert (answer(job), lab.happened, job.usage.total_tokens) == ("paid a", ["a"], 30)


def test_a_step_that_failed_on_an_effect_that_did_nothing_tries_it_again(lab):
    @effect
    def charge():
        if not Path("up").exists():
            raise NotApplied("the bank is closed")
        happened("charged")

    job = lab.start(lambda: one_step(lambda _: [ScriptedModel("plan").call("Plan."), charge()][0])())
    assert (job.status, job.uncertain_outcome) == ("failed", False)
    (lab.folder / "up").touch()

    assert (answer(lab.resume()), lab.happened, lab.asked) == ("plan", ["charged"], 1)


def test_a_failure_that_a_step_caught_and_built_on_replays(lab):
    def work(_):
        try:
            text = ScriptedModel([while_down("first choice")]).call("Write.")
        except ConnectionError as error:
            text = ScriptedModel(f"fallback after {error}").call("Write simply.")
        return bank().run(name=text)

    lab.start(lambda: one_step(work)(), kill="after-receipt")
    (lab.folder / "up").touch()

    assert (answer(lab.recover()), lab.asked) == ("paid fallback after provider down", 2)


def test_a_coworkers_outage_that_the_manager_was_told_of_replays(lab):
    def target():
        boss = clerk([delegates("a")[0], *pays("b")], bank(), role="boss", allow_delegation=True)
        return Crew(agents=[boss, clerk([while_down("late")])], tasks=[task(boss)])

    lab.start(target, kill="after-receipt")
    (lab.folder / "up").touch()
    lab.recover(kill="before-settle")

    assert "provider down" in answer(lab.recover())
    assert lab.happened == ["b"]


def test_a_crew_whose_failure_a_step_caught_and_built_on_fails_again(lab):
    def work(_):
        try:
            return crew_of(clerk([while_down("first choice")])).kickoff().raw
        except ConnectionError:
            return bank().run(name="fallback")

    lab.start(lambda: one_step(work)(), kill="after-receipt")
    (lab.folder / "up").touch()
    lab.recover(kill="after-step")

    assert (answer(lab.recover()), lab.happened, lab.asked) == ("paid fallback", ["fallback"], 3)


def test_a_plain_callback_that_raised_is_not_run_again_unasked(lab):
    def notify(_):
        happened("notified")
        if first_time("failure"):
            raise ValueError("after notifying")

    lab.start(lambda: crew_of(clerk("done"), callback=notify), kill="before-settle")

    assert "callback 'notify'" in stop(lab.recover())
    assert lab.happened == ["notified"]
    assert answer(lab.resume()) == "done"


def test_replayed_calls_do_not_count_against_max_rpm(lab):
    def target():
        reserve = model_requests.reserve
        # The three calls use up the limit, so counting a replayed one would mean a wait.
        model_requests.reserve = lambda *arguments: reserve(*arguments) and die()
        return crew_of(clerk(pays("a", "b"), max_rpm=3))

    lab.start(target, kill="after-receipt", nth=2)

    assert answer(lab.recover()) == "paid a, paid b"


def test_three_attempts_that_record_nothing_new_fail_the_job(lab):
    def work(_):
        ScriptedModel("plan").call("Plan.")
        try:
            read_only(raises(OSError("still down")))()
        except OSError:
            happened("entered")
            if not Path("up").exists():
                die()
        return "done"

    lab.start(lambda: one_step(work)(), kill="by itself")
    for _ in range(3):
        lab.recover(kill="by itself")

    assert stop(lab.recover()).startswith("CrashLoop: 3 attempts in a row")
    assert lab.happened == ["entered"] * 4
    (lab.folder / "up").touch()
    assert answer(lab.resume()) == "done"
