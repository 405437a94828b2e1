"""Calls that CrewAI makes or repeats outside an ordinary agent's loop."""

import asyncio
import sys
import threading
from importlib.metadata import version

import pytest
from crewai import Agent
from crewai.agents.agent_adapters.base_agent_adapter import BaseAgentAdapter
from crewai.lite_agent import LiteAgent
from crewai.tools import tool
from crewai.tools.tool_failure import ToolFailure
from crewai.utilities.evaluators.crew_evaluator_handler import CrewEvaluator

from crewledger.flows import effect
from crewledger.flows.testing import ScriptedModel, call, happened
from support import mcp_bank
from support.lab import answer, first_time, stop
from support.shapes.parts import bank, clerk, crew_of, one_step, pays, send

ABOUT = {"role": "clerk", "goal": "Settle", "backstory": "Careful"}


def failing(declare=lambda body: body, **details):
    def pay(name: str) -> ToolFailure:
        """Pay someone."""
        happened(name)
        return ToolFailure(message="no reply", **details)

    return tool("pay")(declare(pay))


@pytest.mark.parametrize("native", [True, False], ids=["native", "text"])
def test_a_returned_failure_is_uncertain_and_reaches_the_model_as_in_crewai(lab, native):
    lab.start(lambda: crew_of(clerk(pays(*"aba"), failing(code="504"), native=native)), kill="before-settle")
    job = lab.recover()

    assert answer(job).startswith("no reply (code: 504), no reply (code: 504), ")
    assert "was not performed again" in answer(job)
    assert (lab.happened, len(job.uncertain_effects)) == (["a", "b"], 2)


def test_a_failure_that_says_the_call_never_began_leaves_no_doubt(lab):
    def work(_):
        pay = failing(effect, reason="invalid_input")
        return [pay.run(name="a").message for _ in range(2)]

    job = lab.start(one_step(work))

    assert (answer(job).count("no reply"), lab.happened, job.uncertain_effects) == (2, ["a", "a"], [])


def over_a_session_on_its_own_thread():
    """Works as the tools of `MCPServerAdapter` do, which return an error's text like any other."""
    from mcp import ClientSession, StdioServerParameters, stdio_client

    sessions, ready, loop = [], threading.Event(), asyncio.new_event_loop()
    server = StdioServerParameters(command=sys.executable, args=[mcp_bank.__file__, "payments"])

    async def serve():
        async with stdio_client(server, sys.__stderr__) as streams, ClientSession(*streams) as session:
            await session.initialize()
            sessions.append(session)
            ready.set()
            await asyncio.Event().wait()

    @tool("pay")
    def pay(name: str) -> str:
        """Pay someone."""
        reply = asyncio.run_coroutine_threadsafe(sessions[0].call_tool("pay", {"name": name}), loop).result()
        return reply.content[0].text

    threading.Thread(target=loop.run_until_complete, args=[serve()], daemon=True).start()
    assert ready.wait(60)
    return pay


def test_an_mcp_error_that_a_tool_returns_as_text_is_uncertain(lab):
    job = lab.start(lambda: crew_of(clerk(pays("fails", "a", "fails"), over_a_session_on_its_own_thread())))

    assert answer(job).startswith("no reply from the bank, paid a, ")
    assert ((lab.folder / "payments").read_text().split(), len(job.uncertain_effects)) == (["fails", "a"], 1)


def rejects_once(output):
    return not first_time("guardrail"), output.raw


def adapter(name):
    class Adapter(BaseAgentAdapter):
        step_callback: object = None
        function_calling_llm: object = None
        last_messages: list = []  # noqa: RUF012

        def execute_task(self, task, context=None, tools=None):
            return self.tools[0].run(name=name())

        aexecute_task = configure_tools = configure_structured_output = create_agent_executor = lambda *_, **__: None
        get_mcp_tools = get_platform_tools = get_delegation_tools = lambda *_, **__: []

    return crew_of(Adapter(**ABOUT, tools=[bank()]), guardrail=rejects_once)


def subclass(name):
    class PaysFirst(Agent):
        def execute_task(self, task, context=None, tools=None):
            paid = self.tools[0].run(name=name())
            super().execute_task(task, context, tools)
            return paid

    return crew_of(PaysFirst(**ABOUT, llm=ScriptedModel(), tools=[bank()]), guardrail=rejects_once)


def lite(name):
    def turn(messages):
        return "paid a" if "Observation: paid" in str(messages[-1]["content"]) else call("pay", name=name())

    agent = LiteAgent(**ABOUT, llm=ScriptedModel([turn], native=False), tools=[bank()], guardrail=rejects_once)
    return one_step(lambda _: agent.kickoff("Settle up.").raw)()


@pytest.mark.parametrize("kind", [adapter, subclass, lite])
def test_any_kind_of_agent_pays_once_in_a_guardrails_retry(lab, kind):
    lab.start(lambda: kind(lambda: "a"), kill="before-settle")

    assert (answer(lab.recover()), lab.happened) == ("paid a", ["a"])


def test_an_adapter_that_pays_otherwise_in_a_guardrails_retry_is_stopped(lab):
    job = lab.start(lambda: adapter(lambda: "a" if first_time("pay") else "b"))

    assert (stop(job).partition(":")[0], lab.happened) == ("RepeatedEffect", ["a"])


gives_up_at_once = pytest.mark.skipif(
    version("crewai") == "1.15.30", reason="this release lets the agent finish before it reports the timeout"
)


def impatient(_):
    """The first agent's model answers only once the agent has been replaced."""
    replaced, ended = threading.Event(), threading.Event()

    def late(_):
        replaced.wait(60)
        return call("pay", name="late")

    class Watched(Agent):
        def _execute_without_timeout(self, *args, **kwargs):
            try:
                return super()._execute_without_timeout(*args, **kwargs)
            finally:
                ended.set()

    first = Watched(**ABOUT, llm=ScriptedModel([late, "{results}"]), tools=[bank()], max_execution_time=1)
    try:
        return crew_of(first).kickoff().raw
    except TimeoutError:
        result = crew_of(clerk(pays("spare"), bank())).kickoff().raw
    replaced.set()
    assert ended.wait(60)
    return f"{result}, {send('end')}"


@gives_up_at_once
def test_an_agent_past_its_time_calls_no_more_tools_and_replay_does_not_revive_it(lab):
    lab.start(one_step(impatient), kill="after-receipt:send*")

    assert (answer(lab.recover()), lab.happened) == ("paid spare, sent end", ["spare"])


@pytest.mark.slow
def test_an_async_agent_that_ran_out_of_time_does_so_again_on_replay(lab):
    class Stalls(ScriptedModel):
        def call(self, messages, *args, **kwargs):
            threading.Event().wait(2 * ("paid a" in str(messages) and first_time("stall")))
            return super().call(messages, *args, **kwargs)

        async def acall(self, *args, **kwargs):
            return await asyncio.to_thread(self.call, *args, **kwargs)

    def work(_):
        try:
            return asyncio.run(crew_of(clerk(Stalls(pays("a", "late")), bank(), max_execution_time=1)).akickoff()).raw
        except TimeoutError:
            return send("sorry")

    lab.start(one_step(work), kill="after-receipt:send*")

    assert (answer(lab.recover()), lab.happened) == ("sent sorry", ["a"])


@pytest.mark.slow
@gives_up_at_once
def test_a_job_that_failed_over_an_agents_time_gives_it_another_try_on_resume(lab):
    def slow_once(_):
        threading.Event().wait(2 * first_time("slow"))
        return call("pay", name="a")

    job = lab.start(lambda: crew_of(clerk([slow_once, "{results}"], bank(), max_execution_time=1)))
    assert (job.error.type, lab.happened) == ("TimeoutError", [])

    assert (answer(lab.resume()), lab.happened) == ("paid a", ["a"])


def test_artifacts_are_saved_once_under_one_execution_id_and_read_back_as_they_were(lab):
    pytest.importorskip("crewai.artifacts", reason="the oldest supported release has none")
    from crewai.artifacts import Artifact, load_artifact, save_artifact

    def named(name):
        return Artifact(identifier=name, title=name, kind="markdown")

    def work(_):
        crew_of(clerk("draft"), artifact=named("task")).kickoff()
        saved = clerk("draft").kickoff("Write", artifact=named("agent")).artifact
        save_artifact(named("own"), "first")
        first = load_artifact("own")
        save_artifact(named("own"), "second")
        send(saved.id)
        save_artifact(named("own"), "third")
        return f"{first.decode()} {load_artifact('agent').decode()}"

    lab.start(one_step(work), kill="after-receipt")

    assert answer(lab.recover()) == "first draft"
    [folder] = (lab.folder / "artifacts").iterdir()
    files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.md"))
    assert files == ["agent/v1.md", "own/v1.md", "own/v2.md", "own/v3.md", "task/v1.md"]


def test_the_scores_of_a_crews_test_survive_replay(lab):
    def work(_):
        scores = []
        CrewEvaluator.print_crew_evaluation_result = lambda evaluator: scores.append(dict(evaluator.tasks_scores))
        crew_of(clerk("Done.")).test(2, ScriptedModel({"": [{"quality": 9}]}))
        send("report")
        return str(scores)

    lab.start(one_step(work), kill="after-receipt")

    assert (answer(lab.recover()), lab.asked) == ("[{1: [9.0], 2: [9.0]}]", 4)
