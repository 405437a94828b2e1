"""`durable` in one process, beside plain CrewAI."""

import asyncio
import threading
import time
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import partial

import pytest
from crewai import Agent, Crew, CrewOutput, Task
from crewai.flow.flow import Flow, listen, start
from crewai.project import CrewBase, crew
from pydantic import BaseModel

from crewledger.flows import (
    Conflict,
    Entry,
    InvalidRequest,
    JobStopped,
    NeedsAnswer,
    NeedsReview,
    Policy,
    RegistryError,
    Retry,
    Runtime,
    current_job,
    durable,
    effect,
)
from crewledger.flows.testing import ScriptedModel
from crewledger.receipts import UnstorableValue


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def store():
    with Runtime({}) as runtime:
        yield runtime


class Report(BaseModel):
    title: str
    due: date


def reporter(text="Report on {topic}.", turn='{"title": "Otters", "due": "2030-01-02"}', **options):
    agent = Agent(role="Writer", goal="Write", backstory="Brief.", llm=ScriptedModel([turn]))
    task = Task(description=text, expected_output="JSON", agent=agent, **options)
    return Crew(agents=[agent], tasks=[task])


def typed_reporter():
    return reporter(output_pydantic=Report)


@CrewBase
class Reporters:
    agents_config = tasks_config = None

    @crew
    def crew(self):
        return typed_reporter()


@pytest.mark.parametrize(
    "make",
    [typed_reporter, lambda: typed_reporter, Reporters, lambda: Reporters],
    ids=["crew", "factory", "base", "class"],
)
def test_a_crew_gives_what_plain_crewai_gives_and_then_that_stored(make, store):
    plain = typed_reporter().kickoff({"topic": "otters"})
    first, again = (durable(make()).kickoff({"topic": "otters"}, action_id="report") for _ in range(2))
    assert type(first) is CrewOutput and first.pydantic == Report(title="Otters", due=date(2030, 1, 2))
    assert plain == first == again
    assert store.get("report").attempt == 1


@pytest.mark.filterwarnings("ignore:A function callback")
def test_a_crew_object_is_left_as_a_kickoff_leaves_it():
    seen = []
    for _ in range(2):
        made = reporter(callback=lambda _: seen.append(made.tasks[0].output.description))  # noqa: B023
        result = durable(made).kickoff({"topic": "otters"}, action_id="job")
        assert (made.tasks[0].output, made.usage_metrics) == (result.tasks_output[0], result.token_usage)
    assert seen == ["Report on otters."]


def test_one_crew_object_serves_jobs_one_after_another_and_side_by_side():
    both = threading.Barrier(2, timeout=60)
    made = reporter(turn=lambda messages: ("-side" in str(messages) and both.wait(), "done")[1])
    made.kickoff({"topic": "plain"})

    async def side_by_side():
        return await asyncio.gather(*(durable(made).kickoff_async({"topic": f"{n}-side"}) for n in "ab"))

    results = [durable(made).kickoff({"topic": "first"}), *asyncio.run(side_by_side())]
    assert [result.tasks_output[0].description for result in results] == [
        f"Report on {topic}." for topic in ("first", "a-side", "b-side")
    ]


def test_a_crew_that_failed_goes_on_with_what_its_owner_has_mended():
    made = reporter(turn=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        durable(made).kickoff({"topic": "otters"}, action_id="report")
    made.agents[0].llm = ScriptedModel(["mended"])
    assert durable(made).kickoff({"topic": "otters"}, action_id="report").raw == "mended"
    assert made.tasks[0].output.raw == "mended"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (reporter("One."), reporter("Another.")),
        (lambda: reporter("One."), lambda: reporter("Another.")),
        (partial(reporter, "One."), partial(reporter, "Another.")),
    ],
    ids=["crews", "lambdas", "partials"],
)
def test_another_crew_is_never_given_the_stored_result(one, other, store):
    durable(one).kickoff(action_id="first")
    assert durable(other).kickoff(action_id="second").tasks_output[0].description == "Another."
    with pytest.raises(Conflict, match=f"name='{store.get('first').crew_id}'"):
        durable(other).kickoff(action_id="first")
    with pytest.raises(Conflict, match="differ in 'more'"):
        durable(one).kickoff({"more": 1}, action_id="first")


@dataclass
class Invoice:
    total: Decimal
    days: set


class Order(BaseModel):
    report: Report | None = None
    day: date | None = None
    log: list[str] = []
    api_key: str = ""


class Billing(Flow[Order]):
    @start()
    def prepare(self):
        self.state.log.append(self.state.report.title)

    @listen(prepare)
    def bill(self):
        self.state.log.append("billed")
        return Invoice(Decimal("1.50"), {self.state.day}), self.state.report


INPUTS = {"report": Report(title="Otters", due=date(2030, 1, 2)), "day": date(2030, 1, 1)}


def test_a_flow_keeps_the_types_of_its_inputs_its_result_and_its_state():
    plain = Billing()
    expected = plain.kickoff(INPUTS)
    for flow in (Billing(), Billing()):
        assert durable(flow).kickoff(INPUTS, action_id="bill") == expected
        assert flow.state.model_dump(exclude={"id"}) == plain.state.model_dump(exclude={"id"})
        assert type(flow.state.report) is Report
    assert durable(Billing).kickoff(INPUTS, action_id="bill") == expected


class Steps(Flow):
    """Its second step is whatever the test gives it."""

    def __init__(self, then):
        super().__init__()
        self.then = then

    @start()
    def first(self):
        self.state["log"] = [*self.state.get("log", []), "first"]

    @listen(first)
    def second(self):
        return self.then(self)


def test_the_very_exception_is_raised_and_the_same_object_goes_on(store):
    error = KeyError("mine")

    def fail(flow):
        flow.state["log"].append("half")
        raise error

    flow = Steps(fail)
    with pytest.raises(KeyError) as raised:
        durable(flow).kickoff(action_id="job")
    assert raised.value is error
    flow.then = lambda flow: flow.state
    assert durable(flow).kickoff(action_id="job") is flow.state
    assert flow.state["log"] == ["first"]
    assert [entry.replayed for entry in store.inspect("job").timeline if entry.name == "first"] == [True]


def test_a_step_that_raised_after_contact_is_not_repeated_unasked(tmp_path):
    def send(_):
        with open("sent", "a") as file:
            file.write("x")
        if (tmp_path / "sent").read_text() == "x":
            raise ValueError("after sending")

    with pytest.raises(ValueError, match="after sending"):
        durable(Steps(send)).kickoff(action_id="job")
    with pytest.raises(NeedsReview, match=r"(?s)step 'second'.*resume=True"):
        durable(Steps(send)).kickoff(action_id="job")
    assert (tmp_path / "sent").read_text() == "x"
    assert durable(Steps(send)).kickoff(action_id="job", resume=True) is None


@effect
def wire():
    raise TimeoutError("no reply")


def test_an_uncertain_effect_says_how_to_resolve_it_and_then_goes_on(store):
    run = partial(durable(Steps(lambda _: wire())).kickoff, action_id="job")
    for _ in range(2):
        with pytest.raises(NeedsReview, match="crewledger resolve") as stop:
            run()
    store.resolve(stop.value.job.uncertain_effects[0].receipt_id, "applied", "sent")
    assert run() == "sent"


@effect(approval=True)
def pay(cents):
    return f"paid {cents}"


def test_without_a_terminal_it_says_how_to_answer_and_then_goes_on(store):
    flow = Steps(lambda flow: (flow.ask("Which colour?"), pay(5)))
    with pytest.raises(NeedsAnswer, match=r"(?s)Which colour.*crewledger feedback job fb_\w+ TEXT --state-dir"):
        durable(flow).kickoff(action_id="job")
    store.feedback("job", "blue", wait=False)
    with pytest.raises(NeedsAnswer, match=r"crewledger approve appr_\w+ --approver"):
        durable(flow).kickoff(action_id="job")
    [approval] = store.approvals()
    store.approve(approval.approval_id, approval.payload_hash, approver="Reviewer", wait=False)
    assert durable(flow).kickoff(action_id="job") == ("blue", "paid 5")
    assert flow.state["log"] == ["first"]


def test_a_notebook_is_asked_in_its_own_box_and_its_loop_is_no_obstacle(monkeypatch):
    answers = iter(["blue", "", "no"])
    monkeypatch.setattr("builtins.input", lambda _: next(answers))
    flow = Steps(lambda flow: pay(flow.ask("Which colour?")))

    async def cell():
        return durable(flow).kickoff(action_id="job")

    for _ in range(2):
        with pytest.raises(JobStopped, match="was rejected"):
            asyncio.run(cell())


def test_it_blocks_through_a_sleep(store):
    began = time.time()
    assert durable(Steps(lambda _: current_job().sleep(0.5) or time.time())).kickoff(action_id="job") >= began + 0.5
    assert store.get("job").attempt == 1


def test_cancelling_the_task_leaves_a_job_that_goes_on():
    reached, released = threading.Event(), threading.Event()
    made = reporter("Report.", turn=lambda _: (reached.set(), released.wait(60), "done")[2])

    async def main():
        task = asyncio.create_task(durable(made).kickoff_async(action_id="job"))
        await asyncio.to_thread(reached.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        released.set()
        return await durable(made).kickoff_async(action_id="job")

    assert asyncio.run(main()).raw == "done"


def test_with_no_action_id_it_says_which_it_made(capsys, store):
    durable(Steps(lambda _: None)).kickoff()
    assert f"action_id={store.list()[0].action_id!r}" in capsys.readouterr().err


def test_inside_a_job_it_is_a_part_of_that_job(store):
    inner = durable(typed_reporter)
    assert durable(Steps(lambda _: inner.kickoff({"topic": "otters"}, action_id="inner"))).kickoff().pydantic.title
    [job] = store.list()
    assert "model" in [entry.kind for entry in store.inspect(job.action_id).timeline]


def test_what_cannot_be_stored_is_named_and_never_made_up(store, caplog):
    def keep(flow):
        flow.state["password"] = "".join(reversed("drowssap-eht"))
        return {"lock": threading.Lock()}

    assert not durable(Steps(keep)).kickoff(action_id="job")["lock"].locked()
    with pytest.raises(UnstorableValue, match=r"has completed, but its result\.lock"):
        durable(Steps(keep)).kickoff(action_id="job")
    assert "['password']" in caplog.text
    assert "the-password" not in store.inspect("job").model_dump_json()
    with pytest.raises(InvalidRequest, match="not a list"):
        durable(Billing).kickoff(["text"])
    with pytest.raises(RegistryError, match="not a str"):
        durable("support")


def test_an_entry_brings_its_policy_and_its_retries_use_the_same_object():
    errors = iter([ConnectionError("down")])

    def flaky(flow):
        flow.state["log"].append("second")
        if error := next(errors, None):
            raise error

    flow = Steps(flaky)
    durable(Entry(flow, policy=Policy(retry=Retry(max_attempts=2, first_delay=0.01)))).kickoff()
    assert flow.state["log"] == ["first", "second"]


class Doubling(Flow):
    @start()
    def double(self):
        if "n" in self.state:
            return 2 * self.state["n"]
        return [output["raw"] for output in current_job().map("doubling", [{"n": 1}, {"n": 2}])]


def test_a_named_flow_can_be_its_own_children():
    assert durable(Doubling(), name="doubling").kickoff() == ["2", "4"]


def test_a_crew_keeps_its_name_although_a_run_changes_it():
    agent = Agent(role="Writer on {topic}", goal="Write", backstory="Brief.", llm=ScriptedModel())
    task = Task(description="Report on {topic}.", expected_output="Text")
    made = Crew(agents=[agent], tasks=[task], process="hierarchical", manager_llm=ScriptedModel("managed"))
    assert [durable(made).kickoff({"topic": "otters"}, action_id="job").raw for _ in range(2)] == ["managed"] * 2


@effect
def book(seat):
    return f"booked {seat}"


def test_changed_code_stops_the_job_until_the_change_is_undone():
    def run(seat, divisor):
        return durable(Steps(lambda _: (book(seat), 1 / divisor)[0])).kickoff(action_id="job")

    with pytest.raises(ZeroDivisionError):
        run("1A", 0)
    for _ in range(2):
        with pytest.raises(NeedsReview, match="accept_changes=True"):
            run("2B", 1)
    assert run("1A", 1) == "booked 1A"


@effect(compensate=lambda: None)
def reserve():
    pass


def test_a_job_that_was_undone_raises_its_exception_and_does_not_go_on():
    run = partial(durable(Steps(lambda _: (reserve(), 1 / 0))).kickoff, action_id="job")
    with pytest.raises(ZeroDivisionError):
        run()
    with pytest.raises(JobStopped, match="were undone"):
        run()


@pytest.mark.cluster
def test_on_postgresql(postgres):
    url = postgres.new_database()
    results = [durable(Billing(), state_dir=url).kickoff(INPUTS, action_id="bill") for _ in range(2)]
    assert results == [Billing().kickoff(INPUTS)] * 2
