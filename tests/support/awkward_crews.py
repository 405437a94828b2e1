"""A registry of plain CrewAI code that does what a server must survive."""

from __future__ import annotations

import ctypes
import os
import shlex
import subprocess
import sys

from crewai import Crew, Task
from crewai.events import ToolUsageStartedEvent, crewai_event_bus
from crewai.flow.flow import Flow, listen, or_, start
from crewai.tools import tool

from support.stock_crews import WORLD, clerk, crew_of, effect
from support.stock_crews import crews as stock_crews

# Arrives at the point effect:<name>-child, says who it is, and then stays for good.
CHILD = """
import json, os, sys, threading, urllib.request
with open(sys.argv[2] + ".pid", "w") as file:
    file.write(str(os.getpid()))
urllib.request.urlopen(sys.argv[1] + "/effect", json.dumps({"name": sys.argv[2] + "-child"}).encode())
threading.Event().wait()
"""


@tool("run_program")
def run_program(name: str) -> str:
    """Wait for a program that never ends."""
    command = [sys.executable, "-c", CHILD, WORLD, name]
    if name.endswith("frozen"):
        # Holds the interpreter's lock, so that no other thread of this process runs.
        ctypes.PyDLL(None).system(shlex.join(command).encode())
    else:
        subprocess.run(command, start_new_session=name.endswith("detached"))
    return effect(name)


@tool("crash")
def crash(name: str) -> str:
    """Take the process down."""
    os._exit(1)


@tool("complain")
def complain(name: str) -> str:
    """Raise an error that quotes the argument."""
    raise ValueError(f"cannot pay {name}")


@crewai_event_bus.on(ToolUsageStartedEvent)
def faulty_listener(_: object, event: ToolUsageStartedEvent) -> None:
    raise ValueError(event.tool_args)


def with_tools() -> Crew:
    agent = clerk(verbose=True)
    agent.tools += [run_program, crash, complain]
    task = Task(description="{a}", expected_output="Text", agent=agent)
    return Crew(agents=[agent], tasks=[task], verbose=True, tracing=True)


def broken_factory() -> Crew:
    raise KeyError("factory-secret")


class Repeats(Flow):
    @start()
    def answer(self) -> object:
        return self.state["text"] * self.state["times"]


class Raises(Flow):
    @start()
    def fail(self) -> None:
        raise {"exit": SystemExit, "error": RuntimeError}[self.state["kind"]](self.state["secret"])


class RaisesInARace(Flow):
    @start()
    def begin(self) -> None: ...

    @listen(begin)
    def left(self) -> None:
        raise RuntimeError(self.state["secret"])

    @listen(begin)
    def right(self) -> None:
        raise RuntimeError(self.state["secret"])

    @listen(or_(left, right))
    def end(self) -> None: ...


class NotJson(Flow):
    @start()
    def answer(self) -> object:
        deep: list[object] = []
        for _ in range(150):
            deep = [deep]
        return {"nan": float("nan"), "half": "\ud800", "thing": object(), "deep": deep, "huge": 10**5000}


class AsksTheTerminal(Flow):
    @start()
    def ask_stdin(self) -> str:
        return input()


def crews() -> dict[str, object]:
    return stock_crews() | {
        "tools": with_tools,
        "instance": crew_of("{a}"),
        "broken": broken_factory,
        "repeats": Repeats,
        "raises": Raises,
        "race": RaisesInARace,
        "not_json": NotJson,
        "stdin": AsksTheTerminal,
    }
