"""What the shapes are built from."""

from __future__ import annotations

import json
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from crewai import Agent, Crew, Task
from crewai.flow.flow import Flow, start
from crewai.tools import tool

from crewledger.flows import effect, resumable
from crewledger.flows.testing import ScriptedModel, call, happened


@dataclass(frozen=True)
class Shape:
    target: Any
    raw: str
    #: The one argument of each effect, in any order.
    effects: list[str]
    #: None where CrewAI asks the model on its own account, off the journal.
    model_calls: int | None
    #: Whether a kill can find other calls in flight.
    parallel: bool
    failed_calls: int


SHAPES: dict[str, Shape] = {}


def shape(
    raw: str, effects: str, model_calls: int | None, *, parallel: bool = False, failed_calls: int = 0
) -> Callable[[Any], Any]:
    def register(target: Any) -> Any:
        SHAPES[target.__name__] = Shape(target, raw, sorted(effects.split()), model_calls, parallel, failed_calls)
        return target

    return register


@tool("pay")
def pay(name: str) -> str:
    """Pay someone."""
    return f"paid {name}"


@tool("pay")
def wired_pay(name: str) -> str:
    """Pay someone."""
    with socket.socket(type=socket.SOCK_DGRAM) as wire:
        wire.bind(("127.0.0.1", 0))
        wire.sendto(name.encode(), wire.getsockname())
    return f"paid {name}"


def bank(then: Callable[[str], object] = lambda name: None, declare: Callable[[Any], Any] = lambda body: body) -> Any:
    """A `pay` tool that reports each entry into its body as having happened, and then calls `then`."""

    def pay(name: str) -> str:
        """Pay someone."""
        happened(name)
        then(name)
        return f"paid {name}"

    return tool("pay")(declare(pay))


def raises(error: BaseException) -> Callable[..., Any]:
    def fail(*_: Any) -> None:
        raise error

    return fail


@effect
def send(name: str) -> str:
    return f"sent {name}"


def pays(*names: str, tool: str = "pay") -> list[Any]:
    """A script: one call for each name, then the results as the answer."""
    return [*(call(tool, name=name) for name in names), "{results}"]


def clerk(script: Any, *tools: Any, native: bool = True, role: str = "clerk", **options: Any) -> Agent:
    llm = script if hasattr(script, "call") else ScriptedModel(script, native=native)
    return Agent(role=role, goal="Settle", backstory="Careful", llm=llm, tools=list(tools or [pay]), **options)


def task(agent: Agent | None, description: str = "Settle up.", **options: Any) -> Task:
    return Task(description=description, expected_output="Text", agent=agent, **options)


def crew_of(agent: Agent, *descriptions: str, **options: Any) -> Crew:
    """The options go to each task."""
    return Crew(agents=[agent], tasks=[task(agent, each, **options) for each in descriptions or ["Settle up."]])


def one_step(body: Callable[[Any], Any]) -> type[Flow]:
    """A Flow whose only step is `body(flow)`, and may be entered again."""

    @resumable
    class OneStep(Flow):
        @start()
        def work(self) -> Any:
            return body(self)

    return OneStep


class FunctionRunner(ScriptedModel):
    """Runs `available_functions` by itself, as the provider classes do."""

    def call(self, messages: Any, tools: Any = None, callbacks: Any = None, available_functions: Any = None, **more):
        answer = super().call(messages, tools, callbacks, **more)
        if not (available_functions and isinstance(answer, list)):
            return answer
        asked = answer[0]["function"]
        return available_functions[asked["name"]](**json.loads(asked["arguments"]))
