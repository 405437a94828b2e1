"""Records and replays a few small jobs, to tell whether a release of CrewAI that CI has not seen works.

`seams.releases` runs this in a process and a folder of its own. It uses no network.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from crewledger.flows import Job, Runtime, effect, seams
from crewledger.flows.seams import releases
from crewledger.flows.testing.script import call

#: What really ran. Replay leaves crewledger's own modules alone, so it cannot put these counts back.
_ran: Counter[str] = Counter()


class Mismatch(Exception):
    """A job did not do what it does on the tested releases."""


def main(path: str) -> None:
    releases.probing = True
    failure = _failure_of(seams.install) or _failure_of(partial(_replay, True)) or _failure_of(partial(_replay, False))
    checks = {} if failure else {"features.memory": _separate_memories, "features.knowledge": _separate_knowledge}
    off = {seam: reason for seam, check in checks.items() if (reason := _failure_of(check))}
    Path(path).write_text(json.dumps({"failure": failure, "off": off}))
    # Whatever a failed job has left running must not hold up the verdict.
    os._exit(0)


def _failure_of(check: Callable[[], None]) -> str | None:
    try:
        check()
    except Exception as error:
        return str(error) if isinstance(error, Mismatch) else f"{type(error).__name__}: {error}"
    return None


def _replay(native: bool) -> None:
    """A job leaves memory in the middle of a task, for an approval, and is replayed up to there."""
    _ran.clear()
    with Runtime({"probe": partial(_shop, native)}, f"replay-{native}", max_held_jobs=0) as runtime:
        job = runtime.start("probe")
        if job.phase != "awaiting_approval" or _ran["charge"]:
            raise Mismatch(f"a job that should wait for an approval is {job.phase}: {job.error}")
        (approval,) = runtime.approvals()
        result = _result(runtime.approve(approval.approval_id, approval.payload_hash))
    expected = {"first step": 1, "model": 3, "reserve": 1, "charge": 1, "callback": 1}
    if _ran != expected:
        raise Mismatch(f"a replayed job did {dict(_ran)}, and not {expected}")
    if not result.startswith("order 7: "):
        raise Mismatch(f"a replayed job gave {result!r}")


def _shop(native: bool) -> Any:
    from crewai import Agent, Crew, Task
    from crewai.flow.flow import Flow, listen, start
    from crewai.tools import tool

    from crewledger.flows.testing.model import ScriptedModel

    def counted(name: str, result: Any) -> Callable[..., Any]:
        def function(order: Any) -> Any:
            """Act on an order."""
            _ran[name] += 1
            return result

        function.__name__ = name
        return function

    reserve = tool("reserve")(effect(counted("reserve", "reserved")))
    charge = tool("charge")(effect(approval=True)(counted("charge", "charged")))
    script = [counted("model", turn) for turn in (call("reserve", order="7"), call("charge", order="7"), "Done.")]

    class Shop(Flow[Any]):
        @start()
        def choose(self) -> None:
            _ran["first step"] += 1
            self.state["order"] = 7

        @listen(choose)
        def sell(self) -> str:
            model = ScriptedModel(script, native=native)
            agent = Agent(role="Clerk", goal="Sell.", backstory="A clerk.", llm=model, tools=[reserve, charge])
            task = Task(description="Sell.", expected_output="A word.", agent=agent, callback=counted("callback", None))
            return f"order {self.state['order']}: {Crew(agents=[agent], tasks=[task]).kickoff()}"

    return Shop()


def _separate_memories() -> None:
    from crewai.memory.unified_memory import Memory

    from crewledger.flows.testing.model import ScriptedModel

    def remember(text: str) -> list[str]:
        memory = Memory(llm=ScriptedModel(), embedder=lambda texts: [[1.0, 0.0] for _ in texts])
        found = [record.content for record in memory.list_records()]
        if text:
            memory.remember(text, scope="/", categories=["probe"], importance=0.5)
        return found

    with Runtime({name: partial(_one_step, remember) for name in "ab"}, "memories") as runtime:
        jobs = [runtime.start(name, {"text": text}) for name, text in (("a", "note"), ("a", ""), ("b", ""))]
    if [*map(_result, jobs)] != ["[]", "['note']", "[]"]:
        raise Mismatch("two crews did not each have a memory of their own")


def _separate_knowledge() -> None:
    from crewai.knowledge.knowledge import Knowledge

    from crewledger.flows.crew_files.knowledge_store import SharedKnowledge

    def has_own_store(_: str) -> bool:
        return isinstance(Knowledge(collection_name="probe", sources=[]).storage, SharedKnowledge)

    with Runtime({"a": partial(_one_step, has_own_store)}, "knowledge") as runtime:
        if _result(runtime.start("a", {"text": ""})) != "True":
            raise Mismatch("a crew's knowledge went to the store of all crews")


def _one_step(function: Callable[[str], Any]) -> Any:
    from crewai.flow.flow import Flow, start

    class OneStep(Flow[Any]):
        @start()
        def step(self) -> str:
            return str(function(self.state["text"]))

    return OneStep()


def _result(job: Job) -> str:
    if job.status != "completed" or job.output is None:
        raise Mismatch(f"a job that should complete is {job.phase}: {job.error}")
    return str(job.output["raw"])
