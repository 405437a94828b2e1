"""The rest of CrewAI's kickoff methods and arguments, each beside plain CrewAI."""

import asyncio
import threading
from types import MappingProxyType

import pytest
from crewai import LLM, Agent, Crew, Task
from crewai.flow.flow import Flow, listen, start
from crewai.flow.persistence import SQLiteFlowPersistence
from crewai.tasks.conditional_task import ConditionalTask
from opentelemetry import baggage

from crewledger.flows import Conflict, InvalidRequest, NeedsAnswer, Runtime, current_job, durable
from crewledger.flows.testing import ScriptedModel
from support.world import script


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def writers(llm=None, **options):
    agent = Agent(role="Writer", goal="Write", backstory="Brief.", llm=llm or ScriptedModel())
    return Crew(agents=[agent], tasks=[Task(description="{a}", expected_output="Text", agent=agent)], **options)


@pytest.fixture
def streaming(world):
    return lambda: writers(LLM(model="openai/gpt-4o-mini", base_url=f"{world.url}/v1", api_key="none"), stream=True)


def read(target, method, *arguments, **keywords):
    """A stream, and all that it gave."""

    async def read_async():
        stream = await getattr(target, method)(*arguments, **keywords)
        return stream, [each async for each in stream]

    if method != "kickoff":
        return asyncio.run(read_async())
    return (stream := target.kickoff(*arguments, **keywords)), list(stream)


@pytest.mark.parametrize("method", ["kickoff", "kickoff_async"])
def test_a_crew_streams(method, streaming, world, tag):
    plain, expected = read(streaming(), method, {"a": script(f"{tag}p", words=3)})
    crew, inputs = streaming(), {"a": script(tag, words=3)}
    stream, chunks = read(durable(crew), method, inputs, action_id="job")
    assert (type(stream), len(chunks), crew.stream) == (type(plain), len(expected), True)
    assert [stream.get_full_text()] == [stream.result.raw] == world.answers[tag]
    assert read(durable(streaming()), method, inputs, action_id="job")[0].result == stream.result
    assert world.count[f"model:{tag}:0"] == 1


class Halving(Flow):
    @start()
    def ask_model(self):
        return writers().kickoff({"a": "Go"}).raw

    @listen(ask_model)
    def divide(self):
        self.divided = True
        return 1 / self.state["n"]


@pytest.mark.parametrize("method", ["kickoff", "akickoff"])
def test_a_flow_streams_its_own_frames_and_its_errors(method):
    expected = read(Halving(stream=True), method, {"n": 2})[1]
    stream, frames = read(durable(Halving(stream=True)), method, {"n": 2})
    assert ([frame.namespace[:2] for frame in frames if frame.channel == "flow"], stream.result) == (
        [frame.namespace[:2] for frame in expected if frame.channel == "flow"],
        0.5,
    )
    with pytest.raises(ZeroDivisionError):
        read(durable(Halving(stream=True)), method, {"n": 0})


def test_a_factory_cannot_stream():
    with pytest.raises(InvalidRequest, match="Flow itself"):
        durable(lambda: Halving(stream=True)).kickoff()


def test_a_stored_result_leaves_a_flow_its_outputs_and_its_usage():
    (plain := Halving()).kickoff({"n": 2})
    for flow in (Halving(), Halving()):
        durable(flow).kickoff(MappingProxyType({"n": 2}), action_id="job")
        assert (flow.method_outputs, flow.usage_metrics) == (plain.method_outputs, plain.usage_metrics)
        assert flow.divided


def test_a_stored_result_leaves_a_crew_its_texts_and_a_skipped_task_without_output():
    def left_by(run):
        crew = writers()
        crew.tasks.append(
            ConditionalTask(description="No", expected_output="Text", agent=crew.agents[0], condition=lambda _: False)
        )
        run(crew)
        return [(task.description, task.output) for task in crew.tasks]

    plain = left_by(lambda crew: crew.kickoff({"a": "Go"}))
    assert [left_by(lambda crew: durable(crew).kickoff({"a": "Go"}, action_id="job")) for _ in range(2)] == [plain] * 2


def test_for_each_goes_on_at_the_input_that_failed():
    asked, down = [], {"herons"}

    def answer(messages):
        topic = "herons" if "herons" in str(messages) else "otters"
        if topic in down:
            raise ValueError("down")
        asked.append(topic)
        return topic

    inputs = [{"a": "otters"}, {"a": "herons"}]
    with pytest.raises(ValueError, match="down"):
        durable(writers(ScriptedModel([answer]))).kickoff_for_each(inputs, action_id="all")
    down.clear()
    crew, plain = writers(ScriptedModel([answer])), writers(ScriptedModel([answer]))
    results = durable(crew).kickoff_for_each(inputs, action_id="all")
    assert asyncio.run(durable(crew).akickoff_for_each(inputs, action_id="all")) == results
    assert asked == ["otters", "herons"]
    assert [each.tasks_output for each in results] == [each.tasks_output for each in plain.kickoff_for_each(inputs)]
    assert crew.usage_metrics.total_tokens == sum(each.token_usage.total_tokens for each in results) > 0


def test_for_each_streams(streaming, world, tag):
    inputs = [{"a": script(f"{tag}{n}", words=2)} for n in "ab"]
    stream, chunks = read(durable(streaming()), "kickoff_for_each_async", inputs)
    assert chunks and [[each.raw] for each in stream.results] == [world.answers[f"{tag}{n}"] for n in "ab"]


class Customer:
    def __init__(self, name):
        self.name, self.lock = name, threading.Lock()


class Echo(Flow):
    @start()
    def echo(self):
        self.state["files"] = sorted(baggage.get_baggage("flow_input_files"))
        return self.state["given"]


class Greeting(Flow):
    @start()
    def greet(self):
        self.state["greeting"] = f"Hello, {self.state['customer'].name}"

    @listen(greet)
    def sign(self):
        return f"{self.state['greeting']}, from {self.ask('Who signs?')}"


def test_an_input_with_no_stored_form_is_the_callers_own_and_counts_by_what_it_holds():
    with pytest.raises(NeedsAnswer):
        durable(Greeting()).kickoff({"customer": Customer("Ada")}, action_id="job")
    with Runtime({}) as store:
        store.feedback("job", "Grace", wait=False)
    with pytest.raises(Conflict, match="differ in 'customer'"):
        durable(Greeting()).kickoff({"customer": Customer("Bob")}, action_id="job")
    flow, customer = Greeting(), Customer("Ada")
    assert durable(flow).kickoff({"customer": customer}, action_id="job") == "Hello, Ada, from Grace"
    assert flow.state["customer"] is customer


def test_inputs_and_results_may_be_larger_than_over_http():
    text = "x" * 5_000_000
    assert all(durable(Echo()).kickoff({"given": text}, action_id="job") == text for _ in range(2))
    with pytest.raises(Conflict, match="differ in 'given'"):
        durable(Echo()).kickoff({"given": f"{text}y"}, action_id="job")


def test_input_files_reach_the_run_and_count_by_their_content(tmp_path):
    def run():
        durable(flow := Echo()).kickoff({"given": 1}, {"notes": tmp_path / "notes"}, action_id="job")
        return flow.state["files"]

    (tmp_path / "notes").write_text("one")
    assert run() == run() == ["notes"]
    (tmp_path / "notes").write_text("another")
    with pytest.raises(Conflict, match="differ in 'input_files'"):
        run()


def test_a_flow_starts_from_a_persisted_state(tmp_path):
    persistence = SQLiteFlowPersistence(str(tmp_path / "states.db"))
    persistence.save_state("earlier", "echo", {"id": "earlier", "given": "kept"})
    assert durable(Echo(persistence=persistence)).kickoff(restore_from_state_id="earlier") == "kept"


class Family(Flow):
    @start()
    def go(self):
        if (depth := self.state["depth"]) == 0:
            return self.ask("Which colour?")
        return "+".join(each["raw"] for each in current_job().map("family", [{"depth": depth - 1}] * depth))


def test_the_questions_of_jobs_beneath_it_are_asked_too(monkeypatch):
    with pytest.raises(NeedsAnswer, match=r"(?s)crewledger feedback (?!job )\S+ fb_.*action_id='job'"):
        durable(Family(), name="family").kickoff({"depth": 2}, action_id="job")
    monkeypatch.setattr("builtins.input", lambda _: "blue")
    assert durable(Family(), name="family").kickoff({"depth": 2}, action_id="job") == "blue+blue"
