"""`Crew.replay` works in a step, though a job writes nothing to CrewAI's shared file of task outputs."""

import pytest
from crewai import LLM, Agent, Crew, Task
from crewai.flow.flow import Flow, listen, start

from support.world import script


@pytest.fixture
def make_crew(world, tag, tmp_path, monkeypatch):
    monkeypatch.setenv("CREWAI_STORAGE_DIR", str(tmp_path / "crewai"))

    def make():
        llm = LLM(model="openai/gpt-4o-mini", base_url=f"{world.url}/v1", api_key="none")
        agent = Agent(role="Clerk", goal="Settle", backstory="Careful.", llm=llm)
        texts = script(f"{tag}-a"), script(f"{tag}-b") + " {note}"
        return Crew(agents=[agent], tasks=[Task(description=t, expected_output="Text", agent=agent) for t in texts])

    return make


def kick_off(crew):
    crew.kickoff({"note": "kept"})
    return str(crew.tasks[1].id)


def replayed(output):
    return [task.raw for task in output.tasks_output], output.tasks_output[-1].description.split()[-1]


def test_a_new_crew_replays_from_the_latest_kickoff(either_way, make_crew, world, tag):
    outputs = either_way(lambda: replayed(make_crew().replay(kick_off(make_crew()))))
    assert outputs == ([*world.answers[f"{tag}-a"], world.answers[f"{tag}-b"][1]], "kept")


def test_a_job_stores_no_prompts_there_and_cannot_replay_another_jobs_tasks(in_job, make_crew, tmp_path):
    task_id = in_job(lambda: kick_off(make_crew()))
    assert not list(tmp_path.rglob("latest_kickoff_task_outputs.db*"))
    with pytest.raises(ValueError, match="not found"):
        in_job(lambda: make_crew().replay(task_id))


def test_a_job_replays_a_kickoff_made_outside_any_job(in_job, make_crew, world, tag):
    task_id = kick_off(make_crew())
    assert in_job(lambda: replayed(make_crew().replay(task_id)))[0][0] == world.answers[f"{tag}-a"][0]


def test_a_crew_built_in_a_job_works_outside_it(in_job, make_crew, world, tag):
    crew = in_job(make_crew)
    assert replayed(crew.replay(kick_off(crew)))[0][0] == world.answers[f"{tag}-a"][0]


def test_a_resumed_step_replays_the_crew_of_a_step_that_was_skipped(open_runtime, make_crew, world, tag):
    outages = [ConnectionError()]

    class Again(Flow):
        @start()
        def first(self):
            return kick_off(make_crew())

        @listen(first)
        def second(self, task_id):
            if outages:
                raise outages.pop()
            return {"outputs": replayed(make_crew().replay(task_id))}

    runtime = open_runtime(Again)
    job = runtime.start("it")
    assert job.status == "failed"
    outputs = runtime.resume(job.action_id).output["json_dict"]["outputs"]
    assert outputs == [[*world.answers[f"{tag}-a"], world.answers[f"{tag}-b"][1]], "kept"]


def test_a_replay_gets_the_inputs_as_they_were(either_way, make_crew):
    def work():
        inputs, crew = {"note": ["kept"]}, make_crew()
        crew.kickoff(inputs)
        inputs["note"][0] = "changed"
        return replayed(make_crew().replay(str(crew.tasks[1].id)))[1]

    assert either_way(work) == "['kept']"
