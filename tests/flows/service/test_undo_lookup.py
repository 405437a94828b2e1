"""Finding an undo, and the object that it is a method of, long after the effect."""

import pytest
from crewai import LLM, Agent, Crew, Task
from crewai.flow.flow import Flow, listen, start
from crewai.project import CrewBase, agent, before_kickoff, crew, task
from crewai.tools import BaseTool, tool
from pydantic import PrivateAttr

from crewledger.flows import effect
from crewledger.flows.testing import ScriptedModel
from support.flows import flow_of
from support.world import script


@effect(approval=True)
def ship() -> str:
    return "shipped"


def fail():
    raise ValueError


def test_an_undo_of_a_flows_method_sees_the_state_that_the_job_left(open_runtime):
    released = []

    class Order(Flow):
        def release(self, item):
            released.append((item, self.state["hold"]))

        @effect(compensate=release)
        def reserve(self, item):
            return f"hold-{item}"

        @start()
        def hold(self):
            self.state["hold"] = self.reserve("a")
            ship()

    open_runtime(Order).start("it", action_id="j")
    assert (open_runtime(Order).cancel("j").compensation.status, released) == ("done", [("a", "hold-a")])


def test_an_undo_of_a_method_gets_its_own_object(open_runtime):
    released = []

    class Warehouse:
        def __init__(self, region):
            self.region = region

        def release(self, item):
            released.append((self.region, item, self is north))

        @effect(compensate=release)
        def reserve(self, item):
            return "held"

    north = Warehouse("north")
    job = open_runtime(flow_of(lambda: (north.reserve("a"), Warehouse("south").reserve("b"), fail()))).start("it")
    assert (job.compensation.status, released) == ("done", [("south", "b", False), ("north", "a", True)])


@pytest.mark.parametrize("kind", ["function", "class", "object"])
def test_an_agents_tool_is_undone(open_runtime, world, tag, kind):
    released = []

    def build():
        def release(name, result):
            released.append((name, result))

        def pay(name: str) -> str:
            """Pay someone."""
            return "paid"

        class Payer(BaseTool):
            name: str = "pay"
            description: str = "Pay someone."
            _paid: dict = PrivateAttr(default_factory=dict)

            def take_back(self, name):
                released.append((name, self._paid[name]))

            @effect(compensate=take_back)
            def _run(self, name: str) -> str:
                self._paid[name] = "paid"
                return "paid"

        tools = {
            "function": lambda: tool("pay")(effect(pay, compensate=release)),
            "class": Payer,
            "object": lambda: effect(tool("pay")(pay), compensate=release),
        }
        llm = LLM(model="openai/gpt-4o-mini", base_url=f"{world.url}/v1", api_key="none", max_retries=0)
        agent = Agent(role="Clerk", goal="Pay", backstory="Careful.", llm=llm, tools=[tools[kind]()])
        task = Task(description="{a}", expected_output="Text", agent=agent, callback=lambda _: ship())
        return Crew(agents=[agent], tasks=[task])

    runtime = open_runtime(build)
    assert runtime.start("it", {"a": script(tag, pay="ann")}, action_id=tag).phase == "awaiting_approval"
    job = runtime.cancel(tag)
    assert released == [("ann", "paid")], [each.error for each in runtime.inspect(tag).receipts]
    assert job.compensation.status == "done"


def test_functions_from_one_definition_are_told_apart(open_runtime):
    released = []

    def reserver(region):
        return effect(lambda: None, compensate=lambda: released.append(region))

    north, south = reserver("north"), reserver("south")
    open_runtime(flow_of(lambda: (north(), south(), fail()))).start("it")
    assert released == ["south", "north"]


def test_an_undo_that_the_code_no_longer_has_is_named(open_runtime):
    reserve = effect(lambda: None, compensate=lambda: None)
    open_runtime(flow_of(lambda: (reserve(), ship()))).start("it", action_id="j")
    runtime = open_runtime(flow_of(ship))
    job = runtime.cancel("j")
    assert [undo.status for undo in job.compensation.undos] == ["failed"]
    assert "no longer has the function" in runtime.inspect("j").receipts[-1].error


@pytest.mark.parametrize("where", ["nested", "batch"])
def test_each_of_several_flows_is_undone_with_its_own_state(open_runtime, where):
    released = []

    class Leg(Flow):
        def release(self):
            released.append(self.state["hold"])

        @effect(compensate=release)
        def reserve(self, item):
            return f"hold-{item}"

        @start()
        def hold(self):
            self.state["hold"] = self.reserve(self.state["item"])
            return self.state["item"] == "c" and fail()

    class Trip(Flow):
        @start()
        def first(self):
            for item in "ab":
                Leg().kickoff({"item": item})

        @listen(first)
        def second(self):
            Leg().kickoff({"item": "c"})

    if where == "nested":
        open_runtime(Trip).start("it")
    else:
        open_runtime(Leg).start("it", {"inputs": [{"item": item} for item in "abc"]}, operation="batch_run")
    assert sorted(released) == ["hold-a", "hold-b", "hold-c"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("regions", [["south"], ["east", "south"]])
def test_an_undo_of_a_crew_classs_method_gets_the_object_of_its_own_kickoff(open_runtime, regions):
    released = []

    @CrewBase
    class Desk:
        def release(self):
            released.append(self.region)

        @effect(compensate=release)
        def reserve(self):
            return "held"

        @before_kickoff
        def hold(self, inputs):
            self.region = inputs["region"]
            self.reserve()
            return inputs

        @agent
        def clerk(self):
            return Agent(role="Clerk", goal="Book", backstory="Careful.", llm=ScriptedModel(["booked"]))

        @task
        def book(self):
            return Task(description="Book", expected_output="Text", agent=self.clerk(), callback=self.confirm)

        def confirm(self, _):
            return self.region == "south" and fail()

        @crew
        def crew(self):
            return Crew(agents=self.agents, tasks=self.tasks)

    flow = flow_of(lambda: [Desk().crew().kickoff({"region": region}) for region in regions])
    open_runtime(flow if regions[1:] else Desk).start("it", {"region": "south"})
    assert released == regions[::-1]
