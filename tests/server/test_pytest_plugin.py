"""The plugin, as a user's project gets it from the installed package."""

import subprocess
import sys

import pytest


def run_pytest(folder, source, *options):
    (folder / "test_mine.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_an_unused_plugin_imports_nothing(tmp_path):
    source = """
import sys

def test_it():
    assert "crewledger.server.pytest_plugin" in sys.modules
    assert not {"crewai", "crewledger.flows", "crewledger.receipts"} & set(sys.modules)
"""
    ran = run_pytest(tmp_path, source)
    assert ran.returncode == 0, ran.stdout


@pytest.mark.slow
def test_the_fixtures_work_and_a_sweep_is_summed_up(tmp_path):
    source = """
from crewai import Agent, Crew, Task

def crew(llm):
    agent = Agent(role="r", goal="g", backstory="b", llm=llm)
    return Crew(agents=[agent], tasks=[Task(description="d", expected_output="e", agent=agent)])

def test_it(sweep, scripted_model, make_runtime):
    assert make_runtime({"c": crew(scripted_model("Hi"))}).start("c").output["raw"] == "Hi"
    sweep(lambda: crew(scripted_model("Hi")))
"""
    ran = run_pytest(tmp_path, source, "--sweep-point", "after-model")
    assert ran.returncode == 0, ran.stdout
    assert "test_mine.py::test_it: 1 crash point in" in ran.stdout
