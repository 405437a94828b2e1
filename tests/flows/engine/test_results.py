"""What a Flow returns becomes an output that a gateway passes on. It holds no prompt and no provider key."""

import json
from collections import deque
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import pytest
from crewai import LLM, Agent, Crew, Task
from crewai.flow import Flow, human_feedback, start
from pydantic import BaseModel, Field, RootModel, field_serializer

from crewledger.flows.testing import ScriptedModel
from support.flows import flow_of


def writer():
    return Agent(role="Writer", goal="Write", backstory="marker-of-a-prompt", llm=ScriptedModel("The answer."))


def written():
    agent = writer()
    return Crew(agents=[agent], tasks=[Task(description="Write", expected_output="Text", agent=agent)]).kickoff()


@dataclass
class Box:
    content: Any


class Report(BaseModel):
    content: Any
    note: str = Field("marker-of-an-excluded-field", exclude=True)


RESULTS = {
    "a dataclass": lambda: Box(written()),
    "a model with an excluded field": lambda: Report(content=written()),
    "a model around a tuple": lambda: Report(content=("The answer.",)),
    "a root model": lambda: RootModel[Any]([written()]),
    "other containers": lambda: deque([MappingProxyType({"post": written()})]),
    "a crew's dumped output": lambda: written().model_dump(),
    "an agent's dumped output": lambda: writer().kickoff("Write").model_dump(),
    "a model client": lambda: ["The answer.", LLM(model="openai/gpt-4o-mini", api_key="marker-of-a-key")],
}


@pytest.mark.parametrize("result", RESULTS)
def test_a_result_keeps_its_answer_and_nothing_private(open_runtime, result):
    output = open_runtime(flow_of(RESULTS[result])).start("it").output
    assert "The answer." in output["raw"] and "marker-of" not in json.dumps(output)


def test_a_crews_answer_that_a_person_reviewed_last_holds_no_prompt(open_runtime):
    class Reviewed(Flow):
        @start()
        @human_feedback(message="Good?")
        def draft(self):
            return written()

    runtime = open_runtime(Reviewed)
    output = runtime.feedback(runtime.start("it").action_id, "Fine.").output
    assert (output["json_dict"]["output"]["raw"], output["json_dict"]["feedback"]) == ("The answer.", "Fine.")
    assert "marker-of" not in json.dumps(output)


def test_a_result_of_the_users_own_keeps_its_form(open_runtime):
    class Chat(BaseModel):
        messages: tuple[str, ...]

        @field_serializer("messages")
        def joined(self, messages):
            return " ".join(messages)

    output = open_runtime(flow_of(lambda: Chat(messages=("Hello", "there")))).start("it").output
    assert output["pydantic"] == {"messages": "Hello there"}
