"""Crews."""

from __future__ import annotations

import asyncio
import hashlib
import sys
import uuid
from datetime import datetime, timezone
from decimal import Decimal
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

from crewai import Agent, BaseLLM, Crew, PlanningConfig, Process
from crewai.knowledge.source.string_knowledge_source import StringKnowledgeSource
from crewai.mcp import MCPServerStdio
from crewai.memory.unified_memory import Memory
from crewai.project import CrewBase, after_kickoff, agent, before_kickoff, crew
from crewai.project import task as crew_task
from crewai.rag.embeddings.providers.custom.embedding_callable import CustomEmbeddingFunction
from crewai.tasks.conditional_task import ConditionalTask
from crewai.tools import BaseTool, tool
from pydantic import BaseModel

from crewledger.flows import effect, read_only, resumable
from crewledger.flows.testing import ScriptedModel, call
from crewledger.flows.testing.script import next_turn
from support.shapes.parts import FunctionRunner, clerk, crew_of, pay, pays, send, shape, task, wired_pay


class Invoice(BaseModel):
    total: Decimal
    due: datetime


INVOICE = {"total": "1.50", "due": "2030-01-02T00:00:00Z"}


@shape("paid a, paid b", "a b", 3)
def native_tools():
    return crew_of(clerk(pays("a", "b")))


@shape("paid a, paid b, paid c, paid d", "a b c d", 5)
def text_tools():
    return crew_of(clerk(pays(*"abcd"), native=False))


@shape("paid a, paid a, paid b", "a a b", 2, parallel=True)
def parallel_tools():
    return crew_of(clerk([[call("pay", name=name) for name in "aab"], "{results}"]))


class Payer(BaseTool):
    name: str = "pay"
    description: str = "Pay someone."

    def _run(self, name: str) -> str:
        return f"paid {name}"


@tool("wire")
async def wire(name: str) -> str:
    """Wire money."""
    await asyncio.sleep(0)
    return f"wired {name}"


@shape("paid a, wired b", "a b", 3)
def tool_classes_and_async_tools():
    return crew_of(clerk([call("pay", name="a"), call("wire", name="b"), "{results}"], Payer(), wire))


@shape("paid b", "a b", 3)
def tool_limits_and_result_as_answer():
    script = [call("pay", name="a"), call("pay", name="over"), call("last", name="b")]
    return crew_of(clerk(script, Payer(max_usage_count=1), Payer(name="last", result_as_answer=True)))


class Homemade(BaseLLM):
    """Knows nothing of native tools, and reports its usage itself."""

    def call(self, messages, tools=None, callbacks=None, available_functions=None, **_):
        self._track_token_usage_internal({"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15})
        if "Observation: paid a" in messages[-2]["content"] + messages[-1]["content"]:
            return "Final Answer: settled"
        return 'Thought: pay\nAction: pay\nAction Input: {"name": "a"}'


@shape("settled", "a", 2)
def custom_model_class():
    return crew_of(clerk(Homemade(model="homemade")))


@shape("paid b", "a b", 4)
def two_tasks_of_one_agent():
    return crew_of(clerk({"First": pays("a"), "Second": pays("b")}), "First.", "Second.")


@shape("paid a", "a a", 4)
def equal_tasks():
    return crew_of(clerk(pays("a")), "Settle up.", "Settle up.")


@shape("paid c", "a b c", 6, parallel=True)
def async_tasks():
    agents = [clerk(pays(name), role=f"clerk {name}") for name in "abc"]
    return Crew(agents=agents, tasks=[task(each, async_execution=each is not agents[-1]) for each in agents])


@shape("paid c", "a c", 4)
def conditional_tasks():
    one = clerk({"First": pays("a"), "Skipped": pays("b"), "Taken": pays("c")})
    conditional = [
        ConditionalTask(description=text, expected_output="Text", agent=one, condition=resumable(test))
        for text, test in (("Taken.", lambda output: "paid" in output.raw), ("Skipped.", lambda output: False))
    ]
    return Crew(agents=[one], tasks=[task(one, "First."), *conditional])


def delegates(*names: str) -> list[Any]:
    asks = [call("delegate_work_to_coworker", task=f"Pay {name}.", context="Now.", coworker="clerk") for name in names]
    return [*asks, "{results}"]


@shape("paid a, paid b", "a b", 7)
def hierarchy():
    one = clerk({"Pay a": pays("a"), "Pay b": pays("b")})
    manager = ScriptedModel(delegates("a", "b"))
    return Crew(agents=[one], tasks=[task(None)], process=Process.hierarchical, manager_llm=manager)


@shape("paid a", "a", 4)
def delegation():
    boss = clerk(delegates("a"), role="boss", allow_delegation=True)
    return Crew(agents=[boss, clerk(pays("a"))], tasks=[task(boss)])


@shape("paid a", "a", 3)
def crew_planning():
    one = clerk({"by the plan": pays("a")})
    plan = {"list_of_plans_per_task": [{"task_number": 1, "task": "Settle", "plan": "Go by the plan."}]}
    return Crew(agents=[one], tasks=[task(one)], planning=True, planning_llm=ScriptedModel([plan]))


@shape("all paid", "a b", 8, parallel=True)
def agent_planning():
    steps = [
        {"step_number": n, "description": f"Settle with {name}", "tool_to_use": "pay"}
        for n, name in ((1, "a"), (2, "b"))
    ]
    observation = {"step_completed_successfully": True, "remaining_plan_still_valid": True}
    script = {
        "Make a plan": [call("create_reasoning_plan", plan="Pay both.", steps=steps, ready=True)],
        "": [lambda messages: observation if "observ" in messages[0]["content"].lower() else "all paid"],
        "Step\nSettle with a": pays("a"),
        "Step\nSettle with b": pays("b"),
    }
    config = PlanningConfig(plan_prompt="Make a plan for: {description}")
    return crew_of(clerk(FunctionRunner(script), planning_config=config))


# The oldest release goes to the converter at once. Later ones first ask the agent for the structure.
@shape("{'total': Decimal('1.50')}", "a 1.50", 3 if version("crewai") == "1.15.30" else 4)
def structured_output():
    @resumable
    def check(output):
        assert output.pydantic.due == datetime(2030, 1, 2, tzinfo=timezone.utc)
        send(str(output.pydantic.total))

    @resumable
    def report(result):
        result.raw = str(result.pydantic.model_dump(include={"total"}))
        return result

    def answer(messages):
        return "a total of one fifty" if len(messages) < 5 else INVOICE

    one = clerk({"Settle up": [call("pay", name="a"), answer], "": [INVOICE]})
    tasks = [task(one, output_pydantic=Invoice, callback=check)]
    return Crew(agents=[one], tasks=tasks, after_kickoff_callbacks=[report])


@shape("paid a, signed", "a", 4)
def guardrails():
    @resumable
    def signed(output):
        return (True, output) if "signed" in output.raw else (False, "Sign it.")

    script = {"Sign it": [call("pay", name="a"), "{results}, signed"], "": pays("a")}
    return crew_of(clerk(script, wired_pay), guardrail=signed)


@shape("paid a", "a", 3)
def model_guardrail():
    script = {"Settle up": pays("a"), "": [{"valid": True, "feedback": None}]}
    return crew_of(clerk(script), guardrail="Must name who was paid.")


@shape("paid a", "a step task crew", 2)
def callbacks():
    one = clerk(
        pays("a"), native=False, step_callback=resumable(lambda step: "Result" in type(step).__name__ or send("step"))
    )

    @resumable
    async def after_each(output):
        send("crew")

    return Crew(agents=[one], tasks=[task(one, callback=resumable(lambda _: send("task")))], task_callback=after_each)


@shape("paid a for order 7", "before a after", 2)
@resumable
@CrewBase
class crew_base_hooks:
    agents_config: ClassVar[Any] = None
    tasks_config: ClassVar[Any] = None

    @before_kickoff
    def prepare(self, inputs):
        send("before")
        self.order = Decimal(7)
        return inputs | {"token": uuid.uuid4().hex[:6]}

    @after_kickoff
    def report(self, result):
        send("after")
        result.raw += f" for order {self.order}"
        return result

    @agent
    def worker(self) -> Agent:
        return clerk(pays("a"))

    @crew_task
    def settle(self):
        return task(self.worker(), "Settle {token}.")

    @crew
    def crew(self) -> Crew:
        return Crew(agents=self.agents, tasks=self.tasks)


@shape("paid a", "a", 2)
def dates_and_ids_in_prompts():
    now = datetime.now()
    text = f"Settle {object()} at {now}, {now:%Y%m%d_%H%M%S}, {now.ctime()}, {now.timestamp()}."
    return crew_of(clerk(pays("a"), inject_date=True, date_format="%H%M%S%f"), text)


@read_only
@tool("export")
def export() -> str:
    """Export the books."""
    return "".join(f"line {number} of the books\n" for number in range(40_000))


@shape("done", "line", 4)
def oversized_tool_result():
    def read_it(messages):
        told = messages[-1]["content"].split("`")
        path = next(part for part in told if "/" in part)
        return call(told[told.index(path) + 2], file_path=path, start_line=8, line_count=1)

    def pay_if_read(messages):
        return call("pay", name="line" if "line 7 of" in messages[-1]["content"] else messages[-1]["content"])

    return crew_of(clerk([call("export"), read_it, pay_if_read, "done"], export, pay))


@shape("paid b", "a b", 4, failed_calls=1)
def context_overflow():
    script = {
        "in short": [call("pay", name="b"), "{results}"],
        "": [call("pay", name="a"), ValueError("maximum context length exceeded")],
    }

    def turn(messages):
        summing_up = "summar" in messages[0]["content"].lower()
        return "in short" if summing_up else next_turn(script, messages)

    return crew_of(clerk([turn]))


@shape("enough", "a b", 3)
def forced_final_answer():
    return crew_of(clerk([call("pay", name="a"), call("pay", name="b"), "enough"], max_iter=2))


@shape("paid a, paid a, paid b", "a b", 4)
def tool_cache():
    one = clerk(pays("a", "a", "b"))
    return Crew(agents=[one], tasks=[task(one)], cache=True)


@shape("done", "a", 2)
def typed_tool_result():
    @tool("pay")
    def pay(name: str) -> Any:
        """Pay someone."""
        return {"tags": {f"tag {number}" for number in range(20)}, "invoice": Invoice(**INVOICE), "raw": b"\xff"}

    return crew_of(clerk([call("pay", name="a"), "done"], pay))


@shape("paid a", "a", 2)
def execution_time_limit():
    return crew_of(clerk(pays("a"), max_execution_time=200))


def embed(texts: list[str]) -> list[list[float]]:
    return [[1.0, *(byte / 2550 for byte in hashlib.sha256(text.encode()).digest())] for text in texts]


class Embedder(CustomEmbeddingFunction):
    def __init__(self, **_: Any) -> None:
        pass

    def __call__(self, input):
        return embed(input)


@shape("paid b", "a b", None)
def memory():
    analysis = {"memories": ["a was paid"], "suggested_scope": "/", "categories": [], "importance": 0.5}
    remembered = Memory(llm=ScriptedModel([analysis]), embedder=embed, storage=str(Path("memory").absolute()))
    one = clerk({"First": pays("a"), "Second": pays("b")})
    return Crew(agents=[one], tasks=[task(one, "First."), task(one, "Second.")], memory=remembered)


@shape("paid a", "a", 3)
def knowledge():
    one = clerk({"a is owed": pays("a"), "": ["who is owed"]})
    sources = [StringKnowledgeSource(content="a is owed money")]
    embedder = {"provider": "custom", "config": {"embedding_callable": Embedder}}
    return Crew(agents=[one], tasks=[task(one)], knowledge_sources=sources, embedder=embedder)


def mcp_crew(*names: str) -> Crew:
    arguments = ["-S", str(Path(__file__).parents[1] / "mcp_bank.py"), "payments"]
    bank = MCPServerStdio(command=sys.executable, args=arguments)

    class FindsTheTool(ScriptedModel):
        """CrewAI names an MCP tool after the command line of its server."""

        def call(self, messages, tools=None, **more):
            self.script = pays(*names, tool=tools[0]["function"]["name"])
            return super().call(messages, tools, **more)

    return crew_of(Agent(role="clerk", goal="Settle", backstory="Careful", llm=FindsTheTool(), mcps=[bank]))


@shape("paid a", "a", 2)
def mcp_tools():
    return mcp_crew("a")


@shape("paid a, paid b", "a b", 3)
def declared_effects():
    @tool("pay")
    @effect(operation_id=lambda name: f"pay:{name}", idempotent=True)
    def keyed(name: str) -> str:
        """Pay someone."""
        return f"paid {name}"

    return crew_of(clerk(pays("a", "b"), keyed))


@shape("paid a", "a", 4)
def crew_inside_a_tool():
    @tool("outsource")
    @resumable
    def outsource(name: str) -> str:
        """Have another crew pay."""
        return crew_of(clerk(pays(name))).kickoff().raw

    return crew_of(clerk(pays("a", tool="outsource"), outsource))
