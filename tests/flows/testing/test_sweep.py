"""The test kit itself: that it passes what is safe, and catches what is not."""

import asyncio
import getpass
import os
import sqlite3
import sys
import threading
import urllib.request
import uuid
from contextlib import closing
from pathlib import Path
from types import ModuleType

import httpx
import pytest
from crewai import Agent, Crew, Task
from crewai.flow.flow import Flow, listen, start
from crewai.project import CrewBase, crew
from crewai.tools import BaseTool, tool
from pydantic import BaseModel

from crewledger.flows import effect, idempotency_key, resumable
from crewledger.flows.engine.scopes.scope import current_scope
from crewledger.flows.testing import ScriptedModel, SweepError, SweepFailed, call, happened, review, sweep


@tool("pay")
def pay(name: str) -> str:
    """Pay someone."""
    return f"paid {name}"


def crew_of(*turns, tools=(pay,), **options):
    agent = Agent(role="clerk", goal="pay", backstory="careful", llm=ScriptedModel(turns, **options), tools=[*tools])
    return Crew(agents=[agent], tasks=[Task(name="settle", description="Pay.", expected_output="text", agent=agent)])


def payroll():
    return crew_of([call("pay", name="a"), call("pay", name="b")], "Done: {results}")


@CrewBase
class Office:
    agents_config = tasks_config = None

    @crew
    def crew(self):
        return crew_of("Done")


def one_step(body):
    @resumable
    class OneStep(Flow):
        @start()
        def notify(self):
            return body()

    return OneStep


def test_a_tool_cut_short_stops_for_review_and_every_other_point_recovers():
    report = sweep(lambda: crew_of(call("pay", name="a"), "Done: {results}"))

    assert [outcome.point for outcome in report.stopped] == [
        "after-intent:settle/pay(name='a')",
        "after-effect:settle/pay(name='a')",
    ]
    assert [outcome.effects for outcome in report.stopped] == [{}, {"pay(name='a')": 1}]
    assert len(report.recovered) == len(report) - 2 >= 10
    assert {outcome.job.output["raw"] for outcome in report.recovered} == {"Done: paid a"}
    assert {outcome.job.attempt for outcome in report.recovered} == {2}


def test_a_plain_step_recovers_until_its_contact_and_waits_anywhere():
    class Plain(Flow):
        @start()
        def notify(self):
            draft = ScriptedModel("Hello").call("Write")
            happened("page the team")
            return draft + ScriptedModel("!").call("Sign")

    report = sweep(Plain, points=["before-model", "after-step"])

    assert [outcome.verdict for outcome in report] == ["recovered", "stopped for review", "stopped for review"]
    assert "had made contact with the outside world (page the team)" in report["after-step:notify"].reason
    assert [(each.verdict, each.effects) for each in report.waits] == [("recovered", {"page the team": 1})] * 3
    assert [outcome.job.attempt for outcome in report.waits] == [2, 1, 1]
    assert report.summary().endswith("waits: 3, 0 wrong; like plain CrewAI")


def test_a_wait_that_changes_the_output_is_wrong():
    def counts_its_records():
        return len(current_scope.get().run.journal.records)

    report = sweep(one_step(counts_its_records), points="after-step", plain=False, check=False)

    assert report["wait:after-step:notify"] in report.wrong


def test_an_output_that_plain_crewai_would_not_give_is_wrong():
    once = effect(operation_id="the only one")(lambda: len(os.listdir()) + bool(Path(uuid.uuid4().hex).touch()))

    with pytest.raises(SweepFailed, match=r"the output is '\[0, 0\]', but plain CrewAI gives '\[0, 1\]'"):
        sweep(one_step(lambda: str([once(), once()])), points="before-step")


def test_a_target_that_needs_a_job_is_not_compared_with_plain_crewai():
    assert sweep(one_step(effect(lambda: bool(idempotency_key()))), points="before-step").plain is None


def test_the_hook_that_crewbase_adds_by_itself_never_needs_a_review():
    report = sweep(Office)

    assert {outcome.verdict for outcome in report} == {"recovered"}


def test_one_path_is_copied_whole_and_a_point_may_be_spelled_as_on_the_command_line(tmp_path):
    flow = one_step(lambda: Path("letter").read_text())
    with pytest.raises(SweepError, match=r"nothing to copy at .*letter"):
        sweep(flow, copy=tmp_path / "letter")
    (tmp_path / "letter").write_text("hello")

    report = sweep(flow, copy=str(tmp_path / "letter"), points="after_step")

    assert report["after-step:notify"].job.output["raw"] == "hello"


def test_parallel_calls_are_named_by_their_arguments_and_a_review_goes_on():
    report = sweep(payroll, points="after-effect:pay", on_stop=review)

    assert {outcome.point for outcome in report.recovered} == {f"after-effect:settle/pay(name='{n}')" for n in "ab"}
    assert all("may or may not have happened" in outcome.reviews[0] for outcome in report)


def test_a_wrong_resolution_shows_as_a_repeated_effect():
    def careless(runtime, job):
        runtime.resolve(job.uncertain_effects[0].receipt_id, "not_applied")
        runtime.resume(job.action_id)

    with pytest.raises(SweepFailed, match=r"pay\(name='a'\).* happened twice in settle/pay, and once in a clean run"):
        sweep(lambda: crew_of(call("pay", name="a"), "Done"), points="after-effect", on_stop=careless)


def test_a_wrong_resolution_shows_as_a_lost_effect():
    def hopeful(runtime, job):
        runtime.resolve(job.uncertain_effects[0].receipt_id, "applied", "paid a")
        runtime.resume(job.action_id)

    with pytest.raises(SweepFailed, match="happened 0 times"):
        sweep(lambda: crew_of(call("pay", name="a"), "Done"), points="after-intent", on_stop=hopeful)


def test_unrecorded_effects_fail_the_sweep_and_name_the_step(world):
    url = f"{world.url}/effect"

    def unsafe():
        happened("email")
        happened("metric")
        with open("outbox.txt", "a") as outbox:
            outbox.write("hello\n")
        httpx.post(f"{url}?by=httpx", json={"name": "swept"}, trust_env=False)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, b'{"name": "swept"}').close()

    with pytest.raises(SweepFailed) as failure:
        sweep(one_step(unsafe), points=["before-step", "after-step"], ignore="metric")

    report = failure.value.report
    assert [outcome.verdict for outcome in report] == ["recovered", "wrong"]
    assert report["after-step:notify"].effects == {"email": 2, "append to outbox.txt": 2, f"POST {world.url[7:]}": 4}
    assert "'email' happened twice in step 'notify', and once in a clean run" in str(failure.value)
    assert "killed at after-step:notify" in str(failure.value)


def test_a_step_that_changes_its_own_data_twice_is_wrong_and_one_that_settles_on_it_is_not():
    def count(name, into):
        Path(into).write_text((Path(name).read_text() if Path(name).exists() else "") + "I")
        os.replace(into, name)

    def insert(name, verb):
        with closing(sqlite3.connect(name)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS paid (id INTEGER PRIMARY KEY AUTOINCREMENT, name UNIQUE)")
            database.execute(f"{verb} INTO paid (name) VALUES (?)", ["a" if "IGNORE" in verb else None])

    def keep_books():
        count("counter", into="counter")
        count("swapped", into="draft")
        count("metric", into="metric")
        insert("twice.db", "INSERT")
        insert("once.db", "INSERT OR IGNORE")
        Path("report").write_text(str(uuid.uuid4()))
        Path("settled").write_text(Path("settled").read_text() if Path("settled").exists() else "done")

    report = sweep(one_step(keep_books), points="*-step", ignore="change metric", check=False)

    assert [outcome.verdict for outcome in report] == ["recovered", "wrong"]
    assert [fault.partition(":")[0] for fault in report.wrong[0].reason.split("; ")] == [
        f"'change {name}' happened twice in step 'notify'" for name in ("counter", "swapped", "twice.db")
    ]


def test_the_scripted_model_runs_a_crew_without_warnings(caplog):
    assert crew_of(call("pay", name="a"), "Done: {results}").kickoff().raw == "Done: paid a"
    assert [record.message for record in caplog.records if record.name.endswith("base_llm")] == []


def test_an_output_that_a_crash_changes_is_wrong_though_part_of_it_is_random():
    def remembers():
        again = Path("seen").exists()
        Path("seen").touch()
        return f"{uuid.uuid4()} {'again' if again else 'first'}"

    report = sweep(one_step(remembers), points=["before-step", "after-step"], check=False)

    assert [outcome.verdict for outcome in report] == ["recovered", "wrong"]
    assert "again" in report.wrong[0].reason
    assert not report


def test_classes_and_effects_defined_inside_a_test_are_swept():
    class Order(BaseModel):
        order: str = ""
        paid: list[str] = []

    class Ship(BaseTool):
        name: str = "ship"
        description: str = "Ship an order."

        def _run(self, order: str) -> str:
            return f"shipped {order}"

    @effect(idempotent=True)
    async def charge(order):
        await asyncio.sleep(0)
        return Order(order=order)

    @resumable
    class Checkout(Flow[Order]):
        @start()
        async def bill(self):
            self.state.paid.append((await charge(self.state.id)).order)

        @listen(bill)
        def send(self):
            crew = crew_of(call("ship", order=self.state.order), "{results}", tools=[Ship()], native=False)
            return f"{crew.kickoff().raw}, paid {len(self.state.paid)}"

    report = sweep(Checkout, {"order": "A-1"}, points=["after-effect", "after-step:send"], on_stop=review)

    assert report.clean.job.output["raw"] == "shipped A-1, paid 1"
    assert report.clean.effects == {"charge": 1, "ship(order='A-1')": 1}
    assert [outcome.verdict for outcome in report] == ["recovered"] * len(report)


def test_a_crew_object_with_a_tool_made_inside_a_test_is_swept():
    @tool("refund")
    @effect(reconcile=lambda order: "refunded")
    def refund(order: str) -> str:
        """Refund an order."""
        return "refunded"

    report = sweep(crew_of(call("refund", order="1"), "{results}", tools=[refund]), points="after-effect")

    assert [(each.job.output["raw"], each.effects) for each in report.recovered] == [
        ("refunded", {"refund(order='1')": 1})
    ]


def test_a_recovery_that_hangs_is_wrong_and_shows_where():
    def hangs_the_second_time():
        if Path("seen").exists():
            import faulthandler

            faulthandler.dump_traceback_later(0.01, exit=True)
            threading.Event().wait()
        Path("seen").touch()

    report = sweep(one_step(hangs_the_second_time), points="after-step", check=False)

    assert "hangs_the_second_time" in report.wrong[0].reason


def test_a_review_gives_up_on_a_stop_that_no_resume_can_clear():
    class Unstorable(Flow):
        @start()
        def work(self):
            pages = effect(lambda: (page for page in "ab"))()
            effect(happened)("ready")
            return next(pages)

    [outcome] = sweep(Unstorable, points="after-receipt:happened*", on_stop=review, check=False)

    assert (outcome.job.error.type, len(outcome.reviews)) == ("UnstorableValue", 1)


def test_a_script_may_sweep_a_tool_that_it_holds(monkeypatch):
    script = ModuleType("__main__")
    script.__file__, script.refund = "script.py", tool("pay")(pay.func)
    for name in ("__main__", "__mp_main__"):
        monkeypatch.setitem(sys.modules, name, script)
    refund = script.refund

    assert sweep(lambda: crew_of(call("pay", name="a"), "{results}", tools=[refund]), points="after-receipt").recovered


def test_a_clean_run_that_fails_is_an_error_with_its_traceback():
    with pytest.raises(SweepError, match=r"(?s)the clean run ended failed.*ZeroDivisionError"):
        sweep(one_step(lambda: 1 / 0))


def test_a_pattern_that_matches_nothing_is_refused_with_the_points():
    with pytest.raises(SweepError, match=r"(?s)no crash point matches after-reciept.*before-step:notify"):
        sweep(one_step(os.getcwd), points=["before-step", "after-reciept"])


def test_a_target_that_cannot_be_sent_is_refused():
    numbers = (number for number in range(3))
    with pytest.raises(SweepError, match="cannot be sent to another process"):
        sweep(one_step(lambda: next(numbers)))


def test_a_patch_that_would_not_reach_the_runs_is_refused_and_one_made_in_setup_does(monkeypatch):
    flow = one_step(lambda: getpass.getuser())
    monkeypatch.setattr(getpass, "getuser", lambda: "fake")
    with pytest.raises(SweepError, match=r"patched getpass\.getuser"):
        sweep(flow)
    monkeypatch.undo()

    report = sweep(flow, points="after-step", setup=lambda: setattr(getpass, "getuser", lambda: "fake"))

    assert report.recovered[0].job.output["raw"] == "fake"


def test_a_script_is_chosen_by_the_earliest_cue_in_the_prompt():
    class Score(BaseModel):
        value: int

    model = ScriptedModel({"Write": "an essay", "Grade": {"value": 7}, "Fail": OSError("down"), "": "pardon?"})

    assert model.call("Grade this: Write more", response_model=Score) == Score(value=7)
    assert [model.call(prompt) for prompt in ("Write", "Grade", "Sing")] == ["an essay", '{"value": 7}', "pardon?"]
    with pytest.raises(OSError, match="down"):
        model.call("Fail")
