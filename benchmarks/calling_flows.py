"""The crew and the Flow of the `calling` row. Each gives its `size`."""

from __future__ import annotations

from typing import Any

from crewai import Agent, Crew, Task
from crewai.flow.flow import Flow, listen, router, start

from benchmarks.workloads import InstantModel


def crew_of(tasks: int) -> Crew:
    agent = Agent(role="Clerk", goal="Count", backstory="Careful.", llm=InstantModel(model="instant"))
    work = [Task(description=f"<<{{size}} 1 0>> {n}", expected_output="Text", agent=agent) for n in range(tasks)]
    return Crew(agents=[agent], tasks=work)


class Counting(Flow):
    max_method_calls: int = 1000

    @start("again")
    def count(self) -> None:
        self.state["steps"] = self.state.get("steps", 0) + 2

    @router(count)
    def decide(self) -> str:
        return "again" if self.state["steps"] + 2 < self.state["size"] else "enough"

    @listen("enough")
    def report(self) -> Any:
        return self.ask("Is that right?") if self.state.get("asks") else self.state["size"]


REGISTRY = {"counting": Counting}
