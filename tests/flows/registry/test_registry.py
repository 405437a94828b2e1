"""Every form of registry gives each job a crew of its own."""

import gc
import weakref
from functools import cache, partial

import pytest
from crewai import Agent, BaseLLM, Crew, Process, Task
from crewai.flow.flow import Flow, start
from crewai.project import CrewBase, agent, crew, task
from crewai.tools import tool
from pydantic import BaseModel

from crewledger.flows import Entry, RegistryError, Runtime
from crewledger.flows.registry.entries import Registry


class Parrot(BaseLLM):
    """Answers with its prompt, so that a test can see all that a job was told."""

    def call(self, messages, *args, **kwargs):
        return " ".join(message["content"] for message in messages).replace("Final Answer", "")


def writer(goal="Write on {topic}", **options):
    return Agent(role="Writer", goal=goal, backstory="Brief.", llm=Parrot(model="parrot"), **options)


def writing(author=None, description="Cover {topic}", **options):
    author = author or writer()
    return Crew(agents=[author], tasks=[Task(description=description, expected_output="Text", agent=author)], **options)


@CrewBase
class Desk:
    agents_config = tasks_config = None

    @agent
    def author(self):
        return writer()

    @task
    def cover(self):
        return Task(description="Cover {topic}", expected_output="Text", agent=self.author())

    @crew
    def crew(self):
        return Crew(agents=self.agents, tasks=self.tasks)


class Column(Flow):
    @start()
    def cover(self):
        return writing().kickoff({"topic": self.state["topic"]})


FORMS = {
    "factory": lambda: writing,
    "crew": writing,
    "crew base": lambda: Desk,
    "factory of a crew base": lambda: lambda: Desk(),
    "method of one crew base": lambda: Desk().crew,
    "factory of one crew": lambda: partial(lambda same: same, writing()),
    "factory with one agent": lambda: partial(writing, writer()),
    "flow": lambda: Column,
    "factory of a flow": lambda: lambda: Column(),
    "entry": lambda: Entry(writing()),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_job_sees_nothing_of_the_one_before(tmp_path, form):
    with Runtime({"desk": FORMS[form]()}, tmp_path) as runtime:
        answers = [runtime.start("desk", {"topic": topic}).output["raw"] for topic in ("otters", "comets", "otters")]
    assert "Write on comets" in answers[1] and "Cover comets" in answers[1] and "otters" not in answers[1]
    assert answers[0] == answers[2]


def test_an_agent_shared_between_entries_carries_nothing_across(tmp_path):
    shared = writer()
    with Runtime({"a": partial(writing, shared), "b": partial(writing, shared)}, tmp_path) as runtime:
        for crew_id, topic in (("a", "otters"), ("b", "comets"), ("b", "tides"), ("a", "moss")):
            assert f"Write on {topic}" in runtime.start(crew_id, {"topic": topic}).output["raw"]


def test_what_a_factory_makes_anew_around_a_shared_agent_stays_new(tmp_path):
    shared, days = writer(), iter(["Monday", "Tuesday"])
    with Runtime({"desk": lambda: writing(shared, f"It is {next(days)}")}, tmp_path) as runtime:
        for day in ("Monday", "Tuesday"):
            assert day in runtime.start("desk", {"topic": "moss"}).output["raw"]


def test_a_copy_keeps_the_shape_of_its_crew():
    class Verdict(BaseModel):
        text: str

    @tool("look", max_usage_count=1)
    def look() -> str:
        """Look."""

    first, second = writer("First", tools=[look]), writer("Second", mcps=["https://127.0.0.1/mcp"])
    vars(first)["memory"] = memory = object()
    same = {"description": "Same", "expected_output": "Text"}
    tasks = [Task(**same, agent=first), Task(**same, agent=second, output_pydantic=Verdict)]
    tasks.append(Task(**same, agent=second, context=[tasks[0]]))
    options = {"process": Process.hierarchical, "manager_agent": writer("Manage"), "before_kickoff_callbacks": [dict]}
    original = Crew(name="desk", agents=[first, second], tasks=tasks, **options)
    copy = Registry({"desk": original}).build("desk")
    assert [copied.agent.goal for copied in copy.tasks] == ["First", "Second", "Second"]
    assert copy.tasks[2].context[0] is copy.tasks[0] and copy.tasks[1].agent is copy.agents[1] is not second
    assert (copy.agents[1].mcps, copy.tasks[1].output_pydantic) == (second.mcps, Verdict)
    assert (copy.name, copy.manager_agent.goal, copy.before_kickoff_callbacks) == ("desk", "Manage", [dict])
    assert copy.agents[0].memory is memory
    assert copy.id != original.id and copy.agents[0].tools[0] is not look


def test_a_finished_crew_is_not_kept():
    registry = Registry({"desk": writing})
    built = weakref.ref(registry.build("desk").agents[0])
    gc.collect()
    assert built() is None


async def async_factory():
    return writing()


@pytest.mark.parametrize(("factory", "named"), [(dict, "returned a dict"), (async_factory, "is async")])
def test_a_factory_that_gives_no_crew_fails_its_job_by_name(tmp_path, factory, named):
    with Runtime({"desk": factory}, tmp_path) as runtime:
        job = runtime.start("desk")
    assert (job.status, job.uncertain_outcome) == ("failed", False) and named in job.error.message


def test_a_flow_is_never_given_to_two_jobs(tmp_path):
    with Runtime({"desk": cache(lambda: Column())}, tmp_path) as runtime:
        first, second = (runtime.start("desk", {"topic": topic}) for topic in ("otters", "comets"))
    assert first.status == "completed" and "same Flow twice" in second.error.message


@pytest.mark.parametrize("targets", [None, [writing], {"": writing}, {7: writing}, {"a\n": writing}, {"a": 7}])
def test_a_bad_registry_is_refused(targets):
    with pytest.raises(RegistryError):
        Registry(targets)


@pytest.mark.parametrize(
    ("reference", "named"),
    [
        ("crews", "module:attribute"),
        ("absent:crews", "No module named"),
        ("os:absent", "absent"),
        ("sys:exit", "SystemExit"),
    ],
)
def test_a_bad_reference_is_refused_by_its_cause(reference, named):
    with pytest.raises(RegistryError, match=named):
        Registry.load(reference)
