"""A registry of crews as they are deployed to CrewAI's hosted platform."""

from __future__ import annotations

from crewai import Crew, Task
from crewai.tools import tool

from support import operated_crews
from support.stock_crews import clerk, crew_of
from support.world import script


def reviewed() -> Crew:
    task = Task(name="draft", description="{a}", expected_output="Text", agent=(agent := clerk()), human_input=True)
    return Crew(agents=[agent], tasks=[task])


def with_defaults() -> Crew:
    crew = crew_of('{a} {tone} as {"json": 1}')
    crew.before_kickoff_callbacks = [lambda inputs: {"tone": "calm", **inputs}]
    return crew


@tool("consult")
def consult(name: str) -> str:
    """Ask another crew."""
    return crew_of(script(name)).kickoff().raw


def consulting() -> Crew:
    crew = crew_of("{a}")
    crew.tasks[0].tools = [consult]
    return crew


def broken() -> Crew:
    raise RuntimeError("a secret of the factory")


crews = {
    **operated_crews.crews,
    "consulting": consulting,
    "reviewed": reviewed,
    "defaults": with_defaults,
    "broken": broken,
}
