"""Pydantic finds a private attribute only after the usual lookup has failed, which costs a microsecond each time.

A step reads thirty. So CrewAI's own get a descriptor, which returns the same value at once.
"""

from __future__ import annotations

from typing import Any

from crewai import Agent, Crew, Task
from crewai.agents.agent_executor import AgentExecutor
from crewai.flow.runtime import Flow
from crewai.llms.base_llm import BaseLLM

from crewledger.flows.seams.patching import replace


class _Private:
    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        try:
            return model.__pydantic_private__[self._name]
        except (KeyError, TypeError):
            # Python then asks pydantic, as it would have. It does so for the class too, where `model` is None.
            raise AttributeError(self._name) from None


def install() -> None:
    for kind in (Flow, AgentExecutor, Crew, Agent, Task, BaseLLM):
        for name, attribute in kind.__private_attributes__.items():
            if not hasattr(attribute, "__get__") and not any(name in vars(base) for base in kind.__mro__):
                replace(kind, name, _Private(name))
