"""How long a sweep takes, from a cold start: `python -m benchmarks.sweep`."""

from crewai import Agent, Crew, Task
from crewai.tools import tool

from crewledger.flows.testing import ScriptedModel, call, sweep


def crew() -> Crew:
    @tool("pay")
    def pay(name: str) -> str:
        """Pay someone."""
        return f"paid {name}"

    model = ScriptedModel([*(call("pay", name=name) for name in "abcdef"), "{results}"])
    agent = Agent(role="Clerk", goal="Settle accounts", backstory="Careful.", llm=model, tools=[pay])
    return Crew(agents=[agent], tasks=[Task(description="Pay.", expected_output="Text", agent=agent)])


if __name__ == "__main__":
    print(sweep(crew, waits=False, plain=False).summary())
