"""What happens to a seam that does not fit, in each tier. Each case has a process of its own to damage."""

import json

import pytest

from support.programs import python

PROGRAM = """
import json, pkgutil, sys
from crewledger.flows import Runtime, seams
from crewledger.flows.model.errors import UnsupportedCrewAI

seams.keep_crewai_offline()
from crewai import Agent, Crew, Flow, Task
from crewai.flow.flow import start
from crewai.flow.human_feedback import human_feedback
from crewai.knowledge.source.string_knowledge_source import StringKnowledgeSource
from crewledger.flows.testing import ScriptedModel

def crew(agent={}, task={}, **fields):
    agent = Agent(role="a", goal="g", backstory="b", llm=ScriptedModel(), **agent)
    return Crew(agents=[agent], tasks=[Task(description="d", expected_output="e", agent=agent, **task)], **fields)

def flow(function, decorate=lambda step: step):
    class One(Flow):
        @start()
        @decorate
        def step(self):
            return function(self)
    return One()

def remove(*names):
    for name in names:
        owner, _, attribute = name.rpartition(".")
        delattr(pkgutil.resolve_name(owner), attribute)

def outcome(target, **options):
    with Runtime({"it": target}, sys.argv[1]) as runtime:
        job = runtime.start("it", **options)
    return f"{job.phase}: {job.error.message}" if job.error else job.status
"""


def answer(source, folder):
    with python(f"{PROGRAM}\n{source}\nprint(json.dumps(answer))", folder) as program:
        return json.loads(program.stdout.read().splitlines()[-1])


def test_the_http_process_and_the_ledger_import_no_crewai():
    source = """
import sys, crewledger.receipts
print("aiohttp" in sys.modules)
import crewledger.flows, crewledger.server.cli, crewledger.server.service
print("crewai" in sys.modules)
"""
    with python(source) as program:
        assert program.stdout.read().split() == ["False", "False"]


def test_every_seam_fits_the_installed_release():
    from crewledger.flows import seams

    seams.install()
    assert [reason for reason in seams.turned_off().values() if reason != "CREWLEDGER_SPEED_SEAMS is off"] == []


@pytest.mark.slow
def test_a_required_seam_stops_every_start(tmp_path):
    source = """
remove("crewai:Crew.akickoff")
before, answer = Crew.kickoff, []
for _ in range(2):
    try:
        outcome(crew)
    except UnsupportedCrewAI as refusal:
        answer.append(str(refusal))
answer.append(Crew.kickoff is before)
"""
    first, second, untouched = answer(source, tmp_path)
    assert "'required.crews'" in first and "akickoff" in first
    assert second == first and untouched


@pytest.mark.slow
def test_a_speed_seam_turns_itself_off_whole(tmp_path):
    source = """
from openai._base_client import BaseClient
from crewai.events.event_bus import CrewAIEventsBus as Bus
from crewledger.flows.runner.preload import preload

# Each is needed only after its seam has patched something else.
remove("openai.resources.chat.completions.completions.maybe_transform", "openai._streaming.SSEDecoder")
record = Bus._record_event
remove("crewai.events.event_bus:CrewAIEventsBus._record_event")
functions = lambda: (BaseClient._process_response_data, Bus.emit)
before = functions()
preload()
Bus._record_event = record
answer = [sorted(seams.turned_off()), functions() == before, outcome(crew)]
"""
    assert answer(source, tmp_path) == [
        ["features.streaming", "speed.event_bus", "speed.openai_sdk"],
        True,
        "completed",
    ]


@pytest.mark.slow
def test_the_speed_seams_can_be_switched_off(tmp_path, monkeypatch):
    monkeypatch.setenv("CREWLEDGER_SPEED_SEAMS", "off")
    source = 'answer = [outcome(crew), [name for name in sys.modules if ".seams.speed." in name]]'
    assert answer(source, tmp_path) == ["completed", []]


@pytest.mark.slow
def test_a_features_seam_refuses_only_the_jobs_that_use_it(tmp_path):
    source = """
from crewai.utilities.internal_instructor import InternalInstructor
from crewledger.flows.seams.catalog import FEATURES

sys.modules.update({f"crewledger.flows.seams.{name}": None for name in FEATURES})

class Chat(Flow):
    conversational = True

async def call_mcp(_):
    from mcp import ClientSession
    return await ClientSession(None, None).call_tool("pay")

def connect_a2a(_):
    from a2a.client import ClientConfig, ClientFactory
    return ClientFactory(ClientConfig()).create(None)

answer = {
    "plain": [outcome(crew), outcome(lambda: flow(lambda _: "done"), inputs={"message": "Hello"})],
    "a conversational Flow": [outcome(Chat, inputs={"message": "Hello"})],
    "A2A delegation": [outcome(lambda: flow(connect_a2a))],
    "MCP tools": [outcome(lambda: flow(call_mcp))],
    "Crew.replay": [outcome(lambda: flow(lambda _: crew().replay("task")))],
    "human feedback in Flows": [
        outcome(lambda: flow(lambda self: self.ask("Who?"))),
        outcome(lambda: flow(lambda _: "draft", human_feedback(message="Good?"))),
    ],
    "human input in crews": [outcome(lambda: crew(task={"human_input": True}))],
    "knowledge": [outcome(lambda: crew(knowledge_sources=[StringKnowledgeSource(content="A fact.")]))],
    "max_execution_time": [outcome(lambda: crew(agent={"max_execution_time": 60}))],
    "memory": [
        outcome(lambda: flow(lambda self: self.recall("otters"))),
        outcome(crew, operation="memory_reset", inputs={"command_type": "memory"}),
    ],
    "the repair of structured output": [outcome(lambda: flow(lambda _: InternalInstructor("text", dict)))],
    "training": [outcome(lambda: flow(lambda _: crew().train(1, "trained.pkl")))],
}
if "artifact" in Task.model_fields:
    answer["artifacts"] = [outcome(lambda: crew(task={"artifact": True}))]
"""
    outcomes = answer(source, tmp_path)
    assert outcomes.pop("plain") == ["completed", "completed"]
    for feature, each in outcomes.items():
        assert all(text.startswith(f"needs_review: the job uses {feature}, which") for text in each), (feature, each)


@pytest.mark.slow
def test_a_seam_that_waits_for_an_import_is_turned_off_then(tmp_path):
    source = """
import wrapt

wrapt.register_post_import_hook(lambda module: delattr(module, "get_handler"), "crewai.a2a.utils.delegation")
seams.install()
answer = ["features.a2a_calls" in seams.turned_off()]
import crewai.a2a.wrapper
answer += [seams.turned_off()["features.a2a_calls"], outcome(crew)]
"""
    at_first, reason, plain = answer(source, tmp_path)
    assert not at_first and "get_handler" in reason and plain == "completed"
