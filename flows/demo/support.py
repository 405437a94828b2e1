"""A plain CrewAI crew whose tool pays out money. Nothing here knows of crewledger."""

from __future__ import annotations

import json
import re
import time
import uuid
from typing import Any

from crewai import Agent, BaseLLM, Crew, Task
from crewai.events import LLMStreamChunkEvent, crewai_event_bus
from crewai.tools import tool

from crewledger.flows.demo.outside import happen


@tool("refund")
def refund(order: str) -> str:
    """Refund an order, and return the bank's reference."""
    reference = f"RF-{uuid.uuid4().hex[:6].upper()}"
    happen(effect="refund", order=order, reference=reference)
    return reference


class SupportModel(BaseLLM):
    """Stands in for a model: it asks for the refund, then tells the customer, a word at a time."""

    def call(self, messages: Any, *args: Any, **kwargs: Any) -> Any:
        found = re.search(r"order <(.*?)>", " ".join(str(message["content"]) for message in messages), re.DOTALL)
        order = found[1] if found else "unknown"
        if not (results := [message["content"] for message in messages if message["role"] == "tool"]):
            return [{"id": "call_1", "function": {"name": "refund", "arguments": json.dumps({"order": order})}}]
        answer = f"We are sorry about order {order}. Your refund is on its way, with the reference {results[-1]}."
        for word in re.split(r"(?<= )", answer, maxsplit=40):
            crewai_event_bus.emit(self, LLMStreamChunkEvent(chunk=word, call_id="demo"))
            time.sleep(0.03)
        return answer

    def supports_function_calling(self) -> bool:
        return True


def support_crew() -> Crew:
    agent = Agent(
        role="Support agent",
        goal="Put things right for the customer",
        backstory="You work for a small online shop.",
        llm=SupportModel(model="demo"),
        tools=[refund],
    )
    task = Task(name="refund", description="Refund order <{order}>.", expected_output="A short reply", agent=agent)
    return Crew(name="DemoSupport", agents=[agent], tasks=[task])
