"""A registry whose tools need approval, and whose model key and exceptions hold a marker."""

from __future__ import annotations

import threading

from crewai import LLM, Agent, Crew, Task
from crewai.flow.flow import Flow, start
from crewai.flow.persistence import persist
from crewai.tools import tool

from crewledger.flows import effect
from support import stock_crews

PROVIDER_KEY = "sk-marker-provider-key"


@tool("pay")
@effect(approval=True)
def pay(name: str) -> str:
    """Pay someone."""
    return stock_crews.effect(name)


@tool("pay_soon")
@effect(approval=True, approval_ttl=0.5)
def pay_soon(name: str) -> str:
    """Pay someone, if that is approved at once."""
    return stock_crews.effect(name)


def _raise(name: str) -> bool:
    raise ValueError(f"marker-in-test {name}")


@tool("pay_badly")
@effect(approval=_raise)
def pay_badly(name: str) -> str:
    """Fail, with all that must not leak."""
    raise RuntimeError(f"marker-in-tool {name} {PROVIDER_KEY}")


def crew() -> Crew:
    llm = LLM(model="openai/gpt-4o-mini", base_url=f"{stock_crews.WORLD}/v1", api_key=PROVIDER_KEY, max_retries=0)
    agent = Agent(role="Clerk", goal="Pay", backstory="Careful.", llm=llm, tools=[pay, pay_soon, pay_badly])
    return Crew(agents=[agent], tasks=[Task(name="pay", description="{a}", expected_output="Text", agent=agent)])


class Leaky(Flow):
    @start()
    def fail(self) -> None:
        crew().kickoff({"a": self.state["a"]})
        thread = threading.Thread(target=_raise, args=["on a thread"])
        thread.start()
        thread.join()
        raise RuntimeError(f"marker-in-step {PROVIDER_KEY}")


@persist()
class Keeps(Flow):
    @start()
    def show(self) -> str:
        return self.state["kept"]


crews = {"one": crew, "two": crew, "leaky": Leaky, "keeps": Keeps, "keeps-too": Keeps}
