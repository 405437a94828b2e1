"""The operations other than `run`, in this process."""

import hashlib
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from crewai import Crew, Task
from crewai.flow import Flow, start
from crewai.knowledge.knowledge import Knowledge
from crewai.knowledge.source.string_knowledge_source import StringKnowledgeSource
from crewai.memory.unified_memory import Memory
from crewai.tools import tool
from pydantic import BaseModel

from crewledger.flows import (
    Conflict,
    Entry,
    InvalidRequest,
    Policy,
    RegistryError,
    Runtime,
    UnknownId,
    effect,
    resumable,
)
from crewledger.flows.model.operation_inputs import require_valid
from crewledger.flows.testing import ScriptedModel
from support.world import script


@pytest.fixture
def crews(world, monkeypatch, tmp_path):
    for name, value in {
        "WORLD_URL": world.url,
        "OPENAI_BASE_URL": f"{world.url}/v1",
        "OPENAI_API_KEY": "none",
        "CREWAI_STORAGE_DIR": str(tmp_path / "crewai"),
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    from support import operation_crews

    return operation_crews


@pytest.fixture
def open_runtime(crews, tmp_path):
    opened = []

    def open_with(**more):
        opened.append(Runtime(crews.crews() | more, tmp_path / "state", training_dir=tmp_path / "training"))
        return opened[-1]

    yield open_with
    for runtime in opened:
        runtime.close()


def task_ids(runtime, job):
    return [entry.ref for entry in runtime.inspect(job.action_id).timeline if entry.kind == "task"]


def answers(job):
    return [task["raw"] for task in job.output["tasks_output"]]


def test_a_batch_counts_each_items_own_tokens(open_runtime, world, tag):
    inputs = [{"a": script(f"{tag}-0", pay=tag)}, {"a": script(f"{tag}-1")}]
    output = open_runtime().start("one", {"inputs": inputs}, operation="batch_run").output
    assert [result["raw"] for result in output["results"]] == [world.answers[f"{tag}-{i}"][0] for i in range(2)]
    assert [result["token_usage"]["total_tokens"] for result in output["results"]] == [30, 15]
    assert (output["count"], output["token_usage"]["total_tokens"]) == (2, 45)


def test_a_resumed_batch_redoes_only_its_failed_item(open_runtime, crews, world, tag):
    runtime = open_runtime(brittle=lambda: crews.crew_with(crews.clerk(max_retry_limit=0)))
    inputs = [{"a": script(f"{tag}-{i}", pay=f"{tag}-{i}", fail=1 if i == 1 else 9)} for i in range(3)]
    job = runtime.start("brittle", {"inputs": inputs}, operation="batch_run")
    assert (job.status, "index 1" in job.error.message) == ("failed", True)

    assert runtime.resume(job.action_id).output["count"] == 3
    assert [world.count[f"model:{tag}-{i}:1"] for i in range(3)] == [1, 2, 1]
    assert [world.count[f"effect:{tag}-{i}"] for i in range(3)] == [1, 1, 1]


def test_the_flows_of_a_batch_have_their_own_state(open_runtime):
    class Echo(Flow):
        @start()
        def echo(self):
            return {"n": self.state["n"], "id": self.state["id"]}

    job = open_runtime(echo=Echo).start("echo", {"inputs": [{"n": n} for n in range(6)]}, operation="batch_run")
    results = [result["json_dict"] for result in job.output["results"]]
    assert ([result["n"] for result in results], len({result["id"] for result in results})) == ([*range(6)], 6)


def test_replay_keeps_earlier_outputs_through_further_replays(open_runtime, world, tag):
    runtime = open_runtime()
    first = runtime.start("three", {name: script(f"{tag}{name}", pay=f"{tag}{name}") for name in "abc"})
    _, second_id, third_id = task_ids(runtime, first)

    changed = {"task_id": second_id, "inputs": {"a": "unused", "b": script(f"{tag}new")}}
    replayed = runtime.start("three", changed, operation="replay")
    assert answers(replayed) == [answers(first)[0], *world.answers[f"{tag}new"], world.answers[f"{tag}c"][1]]
    assert [world.count[f"effect:{tag}{name}"] for name in "abc"] == [1, 1, 2]
    assert replayed.usage.total_tokens == 45

    of_replay = runtime.start("three", {"task_id": task_ids(runtime, replayed)[-1]}, operation="replay")
    of_first = runtime.start("three", {"task_id": third_id}, operation="replay")
    assert (answers(of_replay)[:2], answers(of_first)[:2]) == (answers(replayed)[:2], answers(first)[:2])


class Verdict(BaseModel):
    score: int


def test_replay_of_a_batch_item_keeps_its_inputs_and_typed_outputs(open_runtime, crews, world, tag):
    def judged():
        agent = crews.clerk()
        agent.tools = []
        first = Task(description="Judge", expected_output="A score", agent=agent, output_pydantic=Verdict)
        return Crew(agents=[agent], tasks=[first, Task(description="{a}", expected_output="Text", agent=agent)])

    runtime = open_runtime(judged=judged)
    batch = runtime.start("judged", {"inputs": [{"a": script(f"{tag}-{i}")} for i in range(2)]}, operation="batch_run")
    replayed = runtime.start("judged", {"task_id": task_ids(runtime, batch)[-1]}, operation="replay")
    assert replayed.output["tasks_output"][0]["pydantic"] == {"score": 7}
    assert replayed.output["raw"] == world.answers[f"{tag}-1"][1]


def test_replay_refuses_what_it_cannot_keep(open_runtime, crews, tag):
    runtime = open_runtime()
    job = runtime.start("three", dict.fromkeys("abc", script(tag)))
    wanted = {"task_id": task_ids(runtime, job)[1]}
    for crew, request in (("three", {"task_id": "absent"}), ("one", wanted)):
        with pytest.raises(UnknownId):
            runtime.start(crew, request, operation="replay")
    edited = open_runtime(three=lambda: crews.crew_of("Now {a}", "{b}")).start("three", wanted, operation="replay")
    assert "has changed" in edited.error.message

    runtime.start("one", {"command_type": "kickoff_outputs"}, operation="memory_reset")
    kept = runtime.start("three", wanted, operation="replay", action_id=tag)
    runtime.start("three", {"command_type": "kickoff_outputs"}, operation="memory_reset")
    with pytest.raises(UnknownId):
        runtime.start("three", wanted, operation="replay")
    assert runtime.start("three", wanted, operation="replay", action_id=tag).output["raw"] == kept.output["raw"]


def training(tag, name="style.json", iterations=1):
    return {"n_iterations": iterations, "artifact_name": name, "inputs": {"a": script(tag)}}


def test_training_waits_for_feedback_and_lands_one_file(open_runtime, world, tag, tmp_path):
    runtime = open_runtime()
    job = runtime.start("one", training(tag, iterations=2), operation="train")
    for feedback in ("shorter", ""):
        assert (job.phase, list((tmp_path / "training").iterdir())) == ("awaiting_feedback", [])
        job = runtime.feedback(job.action_id, feedback)

    content = (tmp_path / "training" / "style.json").read_bytes()
    assert json.loads(content)["Clerk"]["suggestions"] == ["be brief"]
    assert (job.output["sha256"], job.output["size"]) == (hashlib.sha256(content).hexdigest(), len(content))
    assert len(world.answers[tag]) == 4
    assert ([path.name for path in (tmp_path / "training").iterdir()], list(tmp_path.glob("*.pkl"))) == (
        ["style.json"],
        [],
    )


def test_an_earlier_artifact_outlives_a_failure_and_is_then_kept_as_a_version(open_runtime, tag, tmp_path):
    runtime, artifact = open_runtime(), tmp_path / "training" / "style.pkl"
    artifact.parent.mkdir(mode=0o700)
    artifact.write_bytes(b"earlier")
    failed = runtime.start("coached", training(tag, "style.pkl") | {"inputs": {"not_a": 1}}, operation="train")
    assert (failed.status, artifact.read_bytes()) == ("failed", b"earlier")

    assert runtime.start("coached", training(tag, "style.pkl"), operation="train").status == "completed"
    assert list(pickle.loads(artifact.read_bytes())) == ["Clerk"]
    assert [path.read_bytes() for path in (artifact.parent / ".versions" / "style.pkl").iterdir()] == [b"earlier"]


@pytest.mark.parametrize("named_by", ["entry", "crew"])
def test_an_artifacts_guidance_reaches_the_next_prompt(open_runtime, crews, tag, tmp_path, named_by):
    agents = []

    def guided(**options):
        agents.append(crews.clerk())
        return crews.crew_with(agents[-1], **options)

    file = tmp_path / "training" / "style.json"
    target = Entry(guided, artifact=file.name) if named_by == "entry" else lambda: guided(trained_agents_file=file)
    runtime = open_runtime(guided=target)
    runtime.start("guided", {"a": script(tag)})
    runtime.start("coached", training(tag), operation="train")
    runtime.start("guided", {"a": script(tag)})
    assert ["be brief" in str(agent.last_messages) for agent in agents] == [False, True]


def test_crewai_itself_reads_an_artifact_in_its_own_format(open_runtime, crews, tag, tmp_path):
    from crewai.utilities.constants import TRAINED_AGENTS_DATA_FILE

    # A pickle in older releases, and JSON in newer ones.
    name = f"style.{TRAINED_AGENTS_DATA_FILE.rpartition('.')[2]}"
    open_runtime().start("coached", training(tag, name), operation="train")
    crew = crews.crew_with(trained_agents_file=tmp_path / "training" / name)
    crew.kickoff({"a": script(tag)})
    assert "be brief" in str(crew.agents[0].last_messages)


@pytest.mark.parametrize("named_by", ["entry", "crew"])
def test_training_again_does_not_disturb_a_job_under_way(open_runtime, crews, tag, tmp_path, named_by):
    def guided():
        crew = crews.reviewed()
        crew.trained_agents_file = tmp_path / "training" / "style.json" if named_by == "crew" else None
        return crew

    runtime = open_runtime(guided=Entry(guided, artifact="style.json" if named_by == "entry" else None))
    job = runtime.start("guided", {"a": script(tag)})
    runtime.start("coached", training(tag), operation="train")
    assert runtime.feedback(job.action_id, "").status == "completed"


def test_a_manager_learns_too(open_runtime, crews, tag, tmp_path):
    def managed():
        return crews.crew_with(process="hierarchical", manager_llm=crews.clerk().llm)

    open_runtime(managed=Entry(managed, feedback=lambda *_: "shorter")).start(
        "managed", training(tag, iterations=2), operation="train"
    )
    assert list(json.loads((tmp_path / "training" / "style.json").read_text())) == ["Crew Manager"]


def test_a_crew_that_a_tool_runs_during_training_asks_a_person(open_runtime, crews, tag):
    @tool("pay")
    @resumable
    def consult(name: str) -> str:
        """Ask another crew."""
        return crews.reviewed().kickoff({"a": script(name)}).raw

    def consulting():
        crew = crews.crew_with()
        crew.agents[0].tools = crew.tasks[0].tools = [consult]
        return crew

    entry = Entry(consulting, feedback=lambda *_: "shorter", policy=Policy(max_model_calls=9))
    request = training(tag) | {"inputs": {"a": script(tag, pay="inner")}}
    assert open_runtime(it=entry).start("it", request, operation="train").phase == "awaiting_feedback"


def test_an_artifact_that_cannot_be_written_lands_on_a_resume(open_runtime, crews, world, tag, tmp_path):
    runtime = open_runtime(it=Entry(crews.crew_with, feedback=lambda *_: "shorter", policy=Policy(max_tool_calls=0)))
    (in_the_way := tmp_path / "training" / "style.json").mkdir(parents=True)
    job = runtime.start("it", training(tag), operation="train")
    assert (job.status, job.uncertain_outcome, "cannot be written" in job.error.message) == ("failed", False, True)
    in_the_way.rmdir()
    assert (runtime.resume(job.action_id).output["size"], len(world.answers[tag])) == (in_the_way.stat().st_size, 2)


def test_operations_side_by_side_in_one_process_keep_to_themselves(open_runtime, crews, world, tag, tmp_path):
    def crew_of(role):
        agent = crews.clerk()
        agent.role = role
        return crews.crew_with(agent)

    runtime = open_runtime(**{role: Entry(partial(crew_of, role), feedback=lambda *_: "shorter") for role in "AB"})
    judged = {"n_iterations": 2, "eval_llm": "openai/gpt-4o-mini", "inputs": {"a": script(tag)}}
    requests = [(role, "train", training(tag, role, 2)) for role in "AB"] + [(role, "test", judged) for role in "AB"]
    requests.append(("A", "run", {"a": script(tag)}))
    world.hold(point := f"model:{tag}:0")
    with ThreadPoolExecutor(len(requests)) as pool:
        started = [pool.submit(runtime.start, crew, request, operation=name) for crew, name, request in requests]
        world.reached(point, len(requests), timeout=90)
        assert runtime.start("A", {"command_type": "all"}, operation="memory_reset").status == "completed"
        world.release(point)
    jobs = [each.result() for each in started]
    assert [job.usage.successful_requests for job in jobs] == [5, 5, 4, 4, 1]
    assert [len(job.output["scores"]) for job in jobs[2:4]] == [2, 2]
    assert {path.name: list(json.loads(path.read_text())) for path in (tmp_path / "training").iterdir()} == {
        "A": ["A"],
        "B": ["B"],
    }
    assert {path.name for path in tmp_path.iterdir()} <= {"state", "training", "crewai"}


def test_an_artifact_needs_a_training_directory(crews, tmp_path):
    with pytest.raises(RegistryError, match="TRAINING_DIR"):
        Runtime({"guided": Entry(crews.reviewed, artifact="style.json")}, tmp_path)


def test_each_task_of_each_iteration_is_scored(open_runtime, tag):
    request = {"n_iterations": 2, "eval_llm": "openai/gpt-4o-mini", "inputs": dict.fromkeys("abc", script(tag))}
    output = open_runtime().start("three", request, operation="test").output
    assert [(score["iteration"], score["task"], score["score"]) for score in output["scores"]] == [
        (iteration, f"task {task}", 7) for iteration in (1, 2) for task in (1, 2, 3)
    ]
    assert output["mean_seconds"] == pytest.approx(sum(score["seconds"] for score in output["scores"]) / 6)
    assert (output["mean_score"], len(output["task_means"]), output["mean_seconds"] > 0) == (7, 3, True)


@pytest.mark.parametrize(
    "name",
    [
        "gpt-4.1",
        "ollama/qwen2.5:14b",
        "bedrock/us.anthropic.claude-3-haiku-20240307-v1:0",
        "vertex_ai/claude-3-haiku@20240307",
        "ft:gpt-4o-mini:acme::9Xk2",
        "cloudflare/@cf/meta/llama-3-8b",
    ],
)
def test_a_model_name_may_judge(name):
    assert require_valid("test", {"n_iterations": 1, "eval_llm": name}) is None


@pytest.mark.parametrize(
    "name",
    [
        "huggingface/https://models.example/x",
        "gpt-4o?api_key=x",
        "user:secret@models.example",
        "models.example:8080/gpt-4o",
        "openai/127.0.0.1",
        "openai/sk-0123456789abcdef",
        '{"model":"gpt-4o"}',
    ],
)
def test_an_address_or_a_credential_may_not(name):
    with pytest.raises(InvalidRequest, match="must name a model") as refusal:
        require_valid("test", {"n_iterations": 1, "eval_llm": name})
    assert name not in str(refusal.value)


def found(runtime, crew, query, **options):
    job = runtime.start(crew, {"query": [query], **options}, operation="knowledge_query")
    return [result["content"] for result in job.output["results"]]


def test_a_query_finds_the_crews_own_current_knowledge(open_runtime, crews, world, tag):
    facts = [f"Otters sleep holding hands gate:{tag}", "Herons wade"]
    runtime = open_runtime(zoo=lambda: crews.knowing(*facts), bank=lambda: crews.knowing("Otters pay no fees"))
    assert found(runtime, "bank", "otters") == ["Otters pay no fees"]
    assert found(runtime, "zoo", "otters sleep") == facts
    assert found(runtime, "zoo", "herons", results_limit=1) == found(runtime, "zoo", "herons", score_threshold=0.6)
    facts[1] = "Herons fly"
    assert found(runtime, "zoo", "herons") == facts[::-1]
    assert world.count[f"effect:{tag}"] == 1


def test_resetting_one_crews_knowledge_leaves_anothers(open_runtime, crews):
    def archive():
        crew = crews.crew_with(knowledge=Knowledge("notes", [], crews.EMBEDDER))
        if notes:
            crew.knowledge.storage.save([notes.pop()])
        return crew

    notes = ["right note", "left note"]
    runtime = open_runtime(left=archive, right=archive)
    assert [found(runtime, crew, "note") for crew in ("left", "right")] == [["left note"], ["right note"]]
    runtime.start("left", {"command_type": "knowledge"}, operation="memory_reset")
    assert [found(runtime, crew, "note") for crew in ("left", "right")] == [[], ["right note"]]


def test_crews_made_at_import_have_their_own_knowledge(open_runtime, crews):
    handed_out = crews.knowing("right note")
    runtime = open_runtime(left=crews.knowing("left note"), right=lambda: handed_out)
    assert [found(runtime, crew, "note") for crew in ("left", "right")] == [["left note"], ["right note"]]
    assert runtime.start("left", {"command_type": "knowledge"}, operation="memory_reset").status == "completed"
    assert found(runtime, "right", "note") == ["right note"]


def test_crews_made_at_import_that_flows_run_share_no_store(open_runtime, crews):
    def running(side):
        memory = Memory(embedder=crews.WordCounts(), llm=ScriptedModel(RuntimeError("memory does without a model")))
        sources = [StringKnowledgeSource(content=f"{side} fact")]
        crew = crews.crew_with(memory=memory, knowledge_sources=sources, embedder=crews.EMBEDDER)

        class Runs(Flow):
            @start()
            def look(self):
                crew.kickoff({"a": "Begin"})
                memory.remember(f"{side} note", scope="/notes", categories=["notes"], importance=0.5)
                notes = [match.record.content for match in memory.recall("note", scope="/notes", depth="shallow")]
                return [*notes, *(found["content"] for found in crew.query_knowledge(["fact"]))]

        return Runs

    runtime = open_runtime(left=running("left"), right=running("right"))
    for side in ("left", "right"):
        assert json.loads(runtime.start(side).output["raw"]) == [f"{side} note", f"{side} fact"]


def test_resetting_one_crews_memory_leaves_anothers(open_runtime, crews):
    made_at_import = Memory(embedder=crews.WordCounts())

    class Diary(Flow):
        @start()
        def write(self):
            if note := self.state.get("note"):
                self.memory.remember(note, scope="/notes", categories=["notes"], importance=0.5)
            return sorted(match.record.content for match in self.memory.recall("note", depth="shallow"))

    runtime = open_runtime(
        left=lambda: Diary(memory=Memory(embedder=crews.WordCounts())), right=lambda: Diary(memory=made_at_import)
    )
    for crew in ("left", "right"):
        assert runtime.start(crew, {"note": f"{crew} note"}).output["raw"] == f'["{crew} note"]'
    assert runtime.start("left", {"command_type": "memory"}, operation="memory_reset").status == "completed"
    assert [runtime.start(crew).output["raw"] for crew in ("left", "right")] == ["[]", '["right note"]']


def test_a_job_goes_on_after_its_memory_is_reset_under_it(open_runtime, crews, world, tag):
    class Diary(Flow):
        @start()
        def write(self):
            self.memory.remember("old note", scope="/notes", categories=["notes"], importance=0.5)
            crews.effect(tag)
            self.memory.remember("new note", scope="/notes", categories=["notes"], importance=0.5)
            return [match.record.content for match in self.memory.recall("note", depth="shallow")]

    runtime = open_runtime(diary=lambda: Diary(memory=Memory(embedder=crews.WordCounts())))
    assert reset_midway(runtime, world, tag, "diary", "memory").output["raw"] == '["new note"]'


def test_a_job_keeps_its_sources_when_knowledge_is_reset_under_it(open_runtime, crews, world, tag):
    class Asking(Flow):
        @start()
        def look_up(self):
            crew = crews.knowing("Otters hold hands")
            crews.effect(tag)
            return [result["content"] for result in crew.query_knowledge(["otters"])]

    job = reset_midway(open_runtime(asking=Asking), world, tag, "asking", "knowledge")
    assert job.output["raw"] == '["Otters hold hands"]'


def reset_midway(runtime, world, gate, crew, store):
    world.hold(point := f"effect:{gate}")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(runtime.start, crew)
        world.reached(point, timeout=90)
        reset = runtime.start(crew, {"command_type": store}, operation="memory_reset")
        world.release(point)
    assert reset.status == "completed"
    return running.result()


@pytest.mark.parametrize("store", ["memory", "knowledge", "agent_knowledge"])
def test_resetting_a_store_that_the_crew_lacks_says_so(open_runtime, store):
    job = open_runtime().start("one", {"command_type": store}, operation="memory_reset")
    assert (job.status, job.error.type, job.uncertain_outcome) == ("failed", Conflict.__name__, False)


def test_a_flow_cannot_be_trained(open_runtime, tag):
    assert "is a Flow" in open_runtime().start("rounds", training(tag), operation="train").error.message


def test_a_batch_lists_the_questions_of_all_its_items(open_runtime, world, tag):
    runtime, points = open_runtime(), [f"model:{tag}-{index}:0" for index in range(3)]
    for point in points:
        world.hold(point)
    with ThreadPoolExecutor(1) as pool:
        inputs = [{"a": script(f"{tag}-{index}")} for index in range(3)]
        starting = pool.submit(runtime.start, "reviewed", {"inputs": inputs}, operation="batch_run", action_id=tag)
        for point in points:
            world.reached(point)
        for point in points:
            world.release(point)
    questions = starting.result().waiting_for
    assert {entry["item_index"]: [entry["output"]] for entry in questions} == {
        index: world.answers[f"{tag}-{index}"] for index in range(3)
    }
    jobs = [runtime.feedback(tag, "", request_id=entry["request_id"]) for entry in questions]
    assert [(job.phase, job.attempt) for job in jobs] == [("awaiting_feedback", 1)] * 2 + [("done", 2)]


def test_feedback_cannot_stand_in_for_an_approval(open_runtime):
    paid = []

    @effect(approval=True)
    def pay():
        paid.append(True)

    class Paying(Flow):
        @start()
        def settle(self):
            self.ask("Pay?")
            pay()

    runtime = open_runtime(paying=Paying)
    job = runtime.feedback(runtime.start("paying").action_id, "approved")
    with pytest.raises(Conflict, match="needs an approval"):
        runtime.feedback(job.action_id, "approved", request_id=job.waiting_for[0]["request_id"])
    assert (job.phase, paid) == ("awaiting_approval", [])


def test_an_agents_knowledge_reaches_its_prompt_and_can_be_reset(open_runtime, crews, tag, tmp_path):
    agents = []

    def informed():
        agents.append(crews.clerk(knowledge_sources=[StringKnowledgeSource(content=f"{tag} means otter")]))
        return crews.crew_with(agents[-1], embedder=crews.EMBEDDER)

    runtime = open_runtime(informed=informed)
    runtime.start("informed", {"a": script(tag, words=9)})
    assert "means otter" in str(agents[0].last_messages)
    [store] = (tmp_path / "crewai").rglob("knowledge.sqlite3")
    assert b"means otter" in store.read_bytes()
    runtime.start("informed", {"command_type": "agent_knowledge"}, operation="memory_reset")
    assert (agents[-1].knowledge.query([tag]), b"means otter" in store.read_bytes()) == ([], False)
