"""The sweep drives child jobs and retries."""

import time
from pathlib import Path

import pytest
from crewai import Agent, Crew, Task
from crewai.flow.flow import Flow, start
from crewai.tools import tool

from crewledger.flows import Entry, Policy, Retry, current_job, effect, read_only
from crewledger.flows.testing import ScriptedModel, call, review, sweep


@effect
def ship(parcel):
    return f"shipped {parcel}"


class Parcel(Flow):
    @start()
    def work(self):
        ScriptedModel("Ready.").call("Is it ready?")
        current_job().wait_for("packed")
        return ship(self.state["parcel"])


class Order(Flow):
    @start()
    def work(self):
        return ", ".join(each["raw"] for each in current_job().map("parcel", [{"parcel": 1}, {"parcel": 2}]))


@pytest.mark.slow
@pytest.mark.parametrize("on_stop", [None, review])
def test_children_are_killed_at_their_points_and_a_childs_review_is_a_stop(on_stop):
    points = ["after-effect", "after-receipt"] if on_stop is None else "after-effect"
    report = sweep(Order, crews={"parcel": Parcel}, signals={"packed": True}, on_stop=on_stop, points=points)
    assert report.clean.job.output["raw"] == "shipped 1, shipped 2"
    assert (len(report.recovered), len(report.stopped)) == (2, 0 if on_stop else 2)


@read_only
def look_up():
    if time.time() < float(Path("outage_ends").read_text()):
        raise ConnectionError
    return "found"


class Patient(Flow):
    @start()
    def work(self):
        return look_up()


@pytest.mark.slow
def test_the_delay_of_a_retry_is_skipped():
    report = sweep(
        Entry(Patient, policy=Policy(retry=Retry(first_delay=600))),
        setup=lambda: Path("outage_ends").write_text(str(time.time() + 200)),
        points="before-settle",
        plain=False,
    )
    assert (report.clean.job.attempt, len(report.recovered), report.stopped) == (2, 2, [])


@tool("nap")
def nap() -> str:
    """Take a nap."""
    current_job().sleep(3600)
    return "rested"


def napping_crew():
    agent = Agent(role="r", goal="g", backstory="b", tools=[nap], llm=ScriptedModel([call("nap"), "{results}"]))
    return Crew(agents=[agent], tasks=[Task(description="Nap.", expected_output="x", agent=agent)])


@pytest.mark.slow
def test_a_tool_that_is_left_in_order_to_sleep_has_not_happened():
    report = sweep(napping_crew, points="before-settle", plain=False)
    assert (report.clean.effects, len(report.recovered)) == ({"nap()": 1}, 2)
