"""Each job's copy of a registered crew keeps what the user's subclasses have set up."""

import pytest
from crewai import Agent, BaseLLM, Crew, Task
from pydantic import PrivateAttr

from crewledger.flows import Runtime
from support.lab import answer


class Echo(BaseLLM):
    def call(self, messages, *args, **kwargs):
        return f"Final Answer: {[message['content'] for message in messages]}"


ABOUT = {"role": "Clerk", "goal": "Work", "backstory": "Careful."}


class Translator(Agent):
    language: str = "English"

    def __init__(self, into):
        super().__init__(**ABOUT, llm=Echo(model="m"), language=into)

    def execute_task(self, task, context=None, tools=None):
        return f"{super().execute_task(task, context, tools)} in {self.language}"


class Polite(Agent):
    def __init__(self, **fields):
        super().__init__(**fields)
        self.backstory += " Always polite."


class Signed(Task):
    _names: list = PrivateAttr(default_factory=list)

    def prompt(self):
        self._names.append("Ada")
        return f"{super().prompt()} Signed by {self._names}."


class Summary(Signed):
    def __init__(self, topic, agent):
        super().__init__(description=f"Sum up {topic}.", expected_output="Text", agent=agent)


class Office(Crew):
    def __init__(self, agent, task):
        super().__init__(agents=[agent], tasks=[task])


def crew(agent, kind=None):
    task = Summary("it", agent) if kind else Signed(description="Write.", expected_output="Text", agent=agent)
    task._names.append("Bob")
    return kind(agent, task) if kind else Crew(agents=[agent], tasks=[task])


@pytest.mark.parametrize(
    "make",
    [lambda: crew(Polite(**ABOUT, llm=Echo(model="m"))), lambda: crew(Translator("French"), Office)],
    ids=["constructors that take fields", "constructors of their own"],
)
def test_every_job_gives_what_plain_crewai_gives(tmp_path, make):
    with Runtime({"it": make()}, tmp_path / "state") as runtime:
        assert [answer(runtime.start("it")) for _ in range(2)] == [make().kickoff().raw] * 2
