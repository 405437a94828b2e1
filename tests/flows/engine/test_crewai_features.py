"""Hooks, ids and artifacts give what they give in plain CrewAI."""

import pytest
from crewai.artifacts import Artifact, load_artifact, save_artifact
from crewai.events import TaskCompletedEvent, crewai_event_bus
from crewai.hooks import after_tool_call
from crewai.project import CrewBase, crew
from crewai.tools import tool
from crewai.tools.tool_failure import ToolFailure

from crewledger.flows.testing import call
from support.ordinary import crew_of, did, flow_of, pause, paused, ways

pytestmark = pytest.mark.slow


@tool("pay")
def pay() -> str:
    """Pay."""
    did("paid")
    return "paid"


@ways("live", "wait", "kill")
def test_a_crew_class_with_a_hook_is_built_in_each_attempt():
    @CrewBase
    class Stamped:
        agents_config = tasks_config = None

        @after_tool_call
        def stamp(self, context):
            return f"{context.tool_result}!"

        @crew
        def crew(self):
            return crew_of([call("pay"), paused("{results}")], pay)

    return lambda: Stamped().crew()


def listen_for_tasks():
    crewai_event_bus.on(TaskCompletedEvent)(lambda source, event: did("heard"))


def run_a_task(flow):
    return crew_of(["Done."]).kickoff().raw, crewai_event_bus.flush()


@ways("wait", "kill")
def test_a_factory_makes_a_listener():
    return lambda: listen_for_tasks() or flow_of(lambda flow: pause(), run_a_task)()


@ways("wait", "kill")
def test_a_step_makes_a_listener_for_a_later_step():
    return flow_of(lambda flow: listen_for_tasks(), lambda flow: (pause(), run_a_task(flow)))


@ways("live")
def test_a_callable_object_is_read_back_from_its_task():
    class Notes:
        def __call__(self, output):
            self.latest = output.raw

    def work(flow):
        (own := crew_of(["Done."], callback=Notes())).kickoff()
        return own.tasks[0].callback.latest

    return flow_of(work)


@ways("live", "wait", "kill", inputs={"id": "order-7"})
def test_an_input_is_called_id():
    return flow_of(lambda flow: flow.state["id"], lambda flow: (pause(), flow.state["id"]))


@ways("live", "wait", "kill")
def test_a_later_step_reads_and_adds_to_an_artifact():
    def save(text):
        return save_artifact(Artifact(identifier="note", title="Note", kind="markdown"), text).version

    return flow_of(lambda _: save("draft"), lambda _: (load_artifact("note"), save("final"), pause()))


@ways("live", "wait", "kill")
def test_a_tool_that_did_nothing_returns_a_failure_and_is_tried_again():
    @tool("find")
    def find() -> ToolFailure:
        """Find."""
        return ToolFailure(message="no match")

    return lambda: crew_of([call("find"), call("find"), paused("{results}")], find)
