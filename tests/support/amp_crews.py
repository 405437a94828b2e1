"""A registry of crews as they are deployed to CrewAI's hosted platform."""

from __future__ import annotations

from crewai import Crew, Task

from support import operated_crews
from support.stock_crews import clerk, crew_of


def reviewed() -> Crew:
    task = Task(name="draft", description="{a}", expected_output="Text", agent=(agent := clerk()), human_input=True)
    return Crew(agents=[agent], tasks=[task])


def with_defaults() -> Crew:
    crew = crew_of('{a} {tone} as {"json": 1}')
    crew.before_kickoff_callbacks = [lambda inputs: {"tone": "calm", **inputs}]
    return crew


def broken() -> Crew:
    raise RuntimeError("a secret of the factory")


crews = {**operated_crews.crews, "reviewed": reviewed, "defaults": with_defaults, "broken": broken}
