"""The crews that every server runs. They are plain CrewAI, built anew for each job."""

from __future__ import annotations

import re
import time
from typing import Any

from crewai import LLM, Agent, BaseLLM, Crew, Task
from crewai.tools import tool

_ORDER = re.compile(r"<<(\w+) (\d+) ([\d.]+)>>")


class InstantModel(BaseLLM):
    """Reads `<<word times seconds>>` in its prompt, waits that long, and repeats the word."""

    def call(self, messages: Any, *args: Any, **kwargs: Any) -> str:
        word, times, seconds = _ORDER.findall(messages[-1]["content"][:500])[0]
        if float(seconds):
            time.sleep(float(seconds))
        return f"Final Answer: {word * int(times)}"

    def get_context_window_size(self) -> int:
        return 10_000_000


@tool("pay")
def pay(name: str) -> str:
    """Pay someone."""
    return f"paid {name}"


def _crew(llm: BaseLLM, *tools: Any) -> Crew:
    agent = Agent(role="Clerk", goal="Settle accounts", backstory="Careful.", llm=llm, tools=list(tools))
    return Crew(agents=[agent], tasks=[Task(description="{text}", expected_output="Text", agent=agent)])


REGISTRY = {
    "instant": lambda: _crew(InstantModel(model="instant")),
    "wired": lambda: _crew(LLM(model="openai/gpt-4o-mini"), pay),
}
