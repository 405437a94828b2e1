"""Finding the crews and Flows of a project that has no registry and no `[tool.crewai]`."""

import sys

import pytest

from crewledger.flows.model.errors import RegistryError
from crewledger.flows.registry import project
from crewledger.server.cli import registries
from support.commands import crewledger

PARTS = """
from crewai import Agent, Crew, Task
from crewledger.flows.testing import ScriptedModel
agent = Agent(role="Writer", goal="Write", backstory="Careful.", llm=ScriptedModel("done"))
task = Task(description="Write about {topic}", expected_output="Text", agent=agent)
"""
BUILD = "Crew(agents=[agent], tasks=[task])"
CREW = f"{PARTS}crew = {BUILD}\n"
RAN = "open('ran', 'w').close()\n"
FLOW = """
from crewai.flow.flow import Flow, start
class Notes(Flow):
    @start()
    def write(self):
        return "noted"
"""
CREW_BASE = f"""{PARTS}
from crewai.project import CrewBase
@CrewBase
class Writers:
    def crew(self):
        return {BUILD}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (root := tmp_path / "field-notes").mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)

    def write(files):
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        return root

    yield write
    own = {part for path in root.rglob("*.py") for part in path.relative_to(root).with_suffix("").parts}
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in own:
            del sys.modules[name]


SHAPES = {
    "guarded": {"main.py": f"{CREW}if __name__ == '__main__':\n    crew.kickoff()\n"},
    "unguarded": {"crew.py": f"{CREW}result = crew.kickoff()\n{RAN}"},
    "in a try": {"crew.py": f"{CREW}try:\n    crew.kickoff()\nexcept:\n    {RAN}"},
    "through main": {"app.py": f"{CREW}def main():\n    {RAN}    crew.kickoff()\nmain()\n"},
    "asking": {"crew.py": f"{CREW}topic = input('Topic?')\n{RAN}"},
    "imported script": {"flow.py": f"import helper\n{FLOW}", "helper.py": f"import os\nos.crew.kickoff()\n{RAN}"},
    "neighbours": {
        "app/parts.py": PARTS,
        "app/crew.py": f"from crewai import Crew\nfrom parts import *\ncrew = {BUILD}",
    },
    "src": {"src/notes/crew.py": CREW_BASE, "src/notes/main.py": f"from .crew import Writers\n{RAN}"},
    "src below": {"backend/src/notes/flow.py": f"from . import words\n{FLOW}", "backend/src/notes/words.py": ""},
    "factory": {"build.py": f"{PARTS}def make(verbose=False):\n    crew = {BUILD}\n    return crew\n"},
    "clutter": {"flow.py": FLOW, "old.py": "print 1", "tests/a.py": CREW, "env/pyvenv.cfg": "", "env/a.py": CREW},
    "scripts": {
        "pyproject.toml": '[project]\nname = "field-notes"\n[project.scripts]\nrun = "notes.main:run"',
        "src/notes/main.py": "from .crew import Writers",
        "src/notes/crew.py": CREW_BASE,
        "experiment.py": f"{RAN}{CREW}",
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_one_crew_is_found_and_nothing_is_run(folder, shape):
    root = folder(SHAPES[shape])
    assert project.search_project() == project.REFERENCE
    assert list(project.registry()) == ["field-notes"]
    assert not (root / "ran").exists()


def test_several_go_by_their_own_names_and_a_broken_one_is_left_out(folder):
    folder({"a.py": CREW, "b.py": CREW, "flow.py": FLOW, "old.py": f"import absent\n{CREW_BASE}"})
    assert list(project.registry()) == ["a.crew", "b.crew", "Notes"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f"{PARTS}def main():\n    {BUILD}.kickoff()", "none of its 1 Python files defines.*@CrewBase"),
        (f"topic = input()\n{CREW}", "before any kickoff"),
        (f"import absent\n{CREW}", "app.py cannot be served: ModuleNotFoundError"),
        (f"{CREW}try:\n    getattr(crew, 'kickoff')()\nexcept Exception:\n    {RAN}", "importing it calls kickoff"),
        (f"{CREW}from crewledger.flows import Entry\ncrews = {{'a': Entry(crew)}}", "seems to have a registry"),
    ],
    ids=["inside a function", "after input", "broken", "hidden kickoff", "policy"],
)
def test_a_refusal_says_why(folder, text, said):
    root = folder({"app.py": text})
    with pytest.raises(RegistryError, match=said):
        project.registry()
    assert not (root / "ran").exists()


def test_a_script_that_was_found_runs_as_a_job(folder):
    root = folder(SHAPES["unguarded"])
    ran = crewledger(root, "start", "field-notes", "--topic", "otters", "--json")
    assert ran.json["output"]["raw"] == "done" and not (root / "ran").exists()


@pytest.mark.parametrize(
    ("files", "crew_id", "is_demo"),
    [
        ({}, None, True),
        ({"flow.py": FLOW}, None, False),
        ({"flow.py": FLOW}, "support", True),
        ({"flow.py": FLOW, "pyproject.toml": "[project]\nname = 'support'"}, "support", False),
    ],
)
def test_start_runs_the_demo_only_where_the_project_cannot_be_meant(folder, files, crew_id, is_demo):
    folder(files)

    assert registries.for_new_job(None, crew_id) == (registries.DEMO_REGISTRY if is_demo else project.REFERENCE)
