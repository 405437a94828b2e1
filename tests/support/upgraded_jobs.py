"""A program that takes each job one stage further, on whichever release of CrewAI runs it."""

import json
import os
import signal

from crewai import Agent, Crew, Flow, Task
from crewai.flow.flow import listen, start
from crewai.tools import tool
from pydantic import BaseModel

from crewledger.flows import Runtime, effect
from crewledger.flows.testing import ScriptedModel, call


def note(fact):
    with open("facts", "a") as facts:
        print(fact, file=facts)


@tool
@effect
def reserve(order: str) -> str:
    """Reserve an order."""
    note(f"reserve {order}")
    return "reserved"


@tool
@effect(approval=True)
def charge(order: str) -> str:
    """Charge for an order."""
    note(f"charge {order}")
    return "charged"


class Receipt(BaseModel):
    total: int


class Order(BaseModel):
    name: str = ""
    total: int = 0


def crew(order, native=True):
    def agent(script):
        model = ScriptedModel(script, native=native)
        return Agent(role="Clerk", goal="Sell.", backstory="A clerk.", llm=model, tools=[reserve, charge])

    first = agent([call("reserve", order=order), "Reserved."])
    second = agent([call("charge", order=order), call("charge", order=f"{order} postage"), {"total": 7}])
    tasks = [
        Task(description="Reserve it.", expected_output="A word.", agent=first),
        Task(description="Charge for it.", expected_output="The total.", agent=second, output_pydantic=Receipt),
    ]
    return Crew(agents=[first, second], tasks=tasks)


class Shop(Flow[Order]):
    @start()
    def choose(self):
        note("choose")
        self.state.name = "flow"
        return self.state

    @listen(choose)
    def sell(self, order):
        self.state.total = crew(order.name).kickoff().pydantic.total
        return f"{self.state.name} {self.state.total}"


REGISTRY = {
    "native": lambda: crew("native"),
    "text": lambda: crew("text", native=False),
    "flow": Shop,
    "killed": lambda: crew("killed"),
}


def die_after_receipt(boundary):
    if boundary.point == "after-receipt":
        os.kill(os.getpid(), signal.SIGKILL)


def begin():
    with Runtime(REGISTRY, "state", max_held_jobs=0) as runtime:
        for name in ("native", "text", "flow"):
            runtime.start(name, action_id=name)
    with Runtime(REGISTRY, "state", observer=die_after_receipt) as runtime:
        runtime.start("killed", action_id="killed")


def approve_one_each():
    with Runtime(REGISTRY, "state", max_held_jobs=0) as runtime:
        runtime.recover("killed")
        for approval in runtime.approvals():
            runtime.approve(approval.approval_id, approval.payload_hash)
        print(json.dumps({name: runtime.inspect(name).model_dump(mode="json") for name in REGISTRY}))
