"""`crewledger serve` with no registry, in each kind of folder that `crewai create` makes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.providers import ANSWER, Providers
from support.sidecar import Sidecar
from support.world import script

BIN = Path(sys.executable).parent

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("template", ["crew", "crew --classic", "flow", "flow --declarative"])
def test_the_project_is_found_and_runs(world, tmp_path, template):
    server = serve_new_project(world, tmp_path, template)
    try:
        assert server.http.get("/health").json()["crews"] == ["field_notes"]
        response = server.run("first", {"topic": "otters", "current_year": "2027"}, "field_notes")
        assert response.status_code == 200, server.http.get("/jobs/first/timeline").text
        assert response.json()["raw"] in ("otters", *world.answers["unscripted"])
    finally:
        server.kill()


def test_the_flow_that_crewai_creates_goes_on_by_itself_after_a_kill_during_its_model_call(world, tmp_path):
    point = "model:unscripted:0"
    server, before = serve_new_project(world, tmp_path, "flow"), world.count[point]
    try:
        world.hold(point)
        server.submit("first", {}, "field_notes")
        world.reached(point, before + 1)
        server.kill()
        world.release(point)
        server.start()
        view = server.settled("first")
        assert (view["status"], view["attempt"]) == ("completed", 2)
    finally:
        world.release(point)
        server.kill()


@pytest.mark.parametrize("template", ["agent", "agent --format python"])
def test_a_standalone_agent_is_served(world, tmp_path, template):
    with Providers() as providers:
        server = serve_new_project(world, tmp_path, template, OPENAI_BASE_URL=providers.url())
        try:
            response = server.run("first", {"messages": "<<answer>>"}, "field_notes")
            assert response.json().get("raw") == ANSWER, server.http.get("/jobs/first/timeline").text
            server.run("second", {"topic": "otters"}, "field_notes")
            assert 'the input "messages"' in server.settled("second")["error"]["message"]
        finally:
            server.kill()
            providers.shutdown()


def test_a_script_in_a_plain_folder_is_served_and_not_run(world, tmp_path, tag):
    text = "from crewai import Crew\nfrom support.stock_crews import crew_of\nparts = crew_of('{a}')\n"
    text += f"crew = Crew(agents=parts.agents, tasks=parts.tasks)\ncrew.kickoff({{'a': {script(tag)!r}}})\n"
    (tmp_path / "crew.py").write_text(text)
    server = Sidecar(tmp_path, world.url, f"{BIN / 'crewledger'} serve", REGISTRY=None).start()
    try:
        assert [server.run(tag, {"a": script(tag)}, tmp_path.name).json()["raw"]] == world.answers[tag]
    finally:
        server.kill()


def serve_new_project(world, tmp_path, template, **variables):
    kind, *flags = template.split()
    # CREWAI_DMN takes the default of every question that the command would ask.
    environment = os.environ | {"CREWAI_DMN": "1", "HOME": str(tmp_path)}
    command = [BIN / "crewai", "create", kind, "field_notes", *flags]
    subprocess.run(command, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, check=True)

    server = Sidecar(tmp_path / "field_notes", world.url, f"{BIN / 'crewledger'} serve", REGISTRY=None)
    server.env |= variables
    return server.start()


def test_a_declared_crews_default_inputs_apply(world, tmp_path, tag):
    agent = {"role": "Writer", "goal": "Write", "backstory": "Careful.", "llm": "openai/gpt-4o-mini"}
    task = {"name": "write", "description": "{plan} {topic}", "expected_output": "Text", "agent": "writer"}
    crew = {"name": "notes", "agents": ["writer"], "tasks": [task], "inputs": {"plan": script(tag), "topic": "herons"}}
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents" / "writer.jsonc").write_text(json.dumps(agent))
    (tmp_path / "crew.jsonc").write_text(json.dumps(crew))
    (tmp_path / "pyproject.toml").write_text('[tool.crewai]\ntype = "crew"\ndefinition = "crew.jsonc"\n')
    (tmp_path / ".env").write_text("OPENAI_API_KEY=none\n", encoding="utf-8-sig")
    environment = {name: value for name, value in os.environ.items() if name != "OPENAI_API_KEY"}

    command = [BIN / "crewledger", "start", "--topic", "otters", "--json"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment | {"OPENAI_BASE_URL": f"{world.url}/v1"})
    assert json.loads(printed)["output"]["tasks_output"][0]["description"] == f"{script(tag)} otters"
