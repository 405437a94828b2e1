"""`durable` in real scripts, whose classes live in `__main__`: kills, Ctrl-C, terminals, and two at once."""

import os
import pty
import runpy
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from crewledger.flows.testing.processes import exit_code, fork, in_clean_process
from support.commands import crewledger
from support.waiting import wait_until
from support.world import script

pytestmark = pytest.mark.slow

SCRIPT = '''
import os, signal, sys, time
from datetime import date
from pathlib import Path

from crewai import Agent, Crew, Task
from crewai.flow.flow import Flow, listen, start
from crewai.tools import tool
from pydantic import BaseModel

from crewledger.flows import durable, effect
from crewledger.flows.testing import ScriptedModel, call

KIND, WAY = sys.argv[1:]


class Report(BaseModel):
    title: str
    due: date


@tool("pay")
def pay(name: str) -> str:
    """Pay someone."""
    with open("paid", "a") as file:
        print(name, file=file)
    return "paid"


def answer(_):
    if WAY == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if WAY == "hang":
        os.write(1, b"thinking")
        while not Path("go").exists():
            time.sleep(0.01)
    return '{"title": "Otters", "due": "2030-01-02"}'


llm = ScriptedModel([call("pay", name="a"), answer])
agent = Agent(role="Clerk", goal="Pay", backstory="Careful.", tools=[pay], llm=llm)
task = Task(description="On {topic}.", expected_output="JSON", agent=agent, output_pydantic=Report)
crew = Crew(agents=[agent], tasks=[task])


class State(BaseModel):
    topic: str = ""
    days: list[date] = []
    report: Report | None = None


@effect(approval=True)
def publish(colour):
    return f"published in {colour}"


class Reporting(Flow[State]):
    @start()
    def plan(self):
        self.state.days.append(date(2030, 1, 1))

    @listen(plan)
    def write(self):
        if KIND == "asks":
            return publish(self.ask("Which \\x1b[31mcolour?"))
        self.state.report = crew.kickoff({"topic": self.state.topic}).pydantic
        return self.state


target = crew if KIND == "crew" else Reporting()
kickoff = target.kickoff if WAY == "plain" else lambda inputs: durable(target).kickoff(inputs, action_id="job")
result = kickoff({"topic": "otters"})
if KIND == "crew":
    assert type(result.pydantic) is Report and crew.tasks[0].output.pydantic == result.pydantic
    result = result.model_dump()
elif KIND == "flow":
    assert result is target.state and type(result.report) is Report
    result = result.model_dump(exclude={"id"})
Path(f"result-{os.getpid()}").write_text(repr(result))
'''


class Script:
    """Runs in a fork of a clean process, which has CrewAI imported and the seams installed."""

    def __init__(self, folder, kind, way, *, terminal=False):
        folder.mkdir(exist_ok=True)
        self.folder, self.seen = folder, b""
        (folder / "report.py").write_text(SCRIPT)
        self.screen, inner = pty.openpty()

        def run():
            os.chdir(folder)
            os.dup2(inner if terminal else os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(inner, 1)
            os.dup2(inner, 2)
            sys.stdin, sys.argv = open(0, closefd=False), ["report.py", kind, way]  # noqa: SIM115
            signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                runpy.run_path("report.py", run_name="__main__")
            except KeyboardInterrupt:
                os._exit(130)

        self.pid = fork(run)
        os.close(inner)

    def expect(self, text):
        while text.encode() not in self.seen:
            try:
                self.seen += os.read(self.screen, 4096)
            except OSError:
                raise AssertionError(f"it ended without {text!r}: {self.seen.decode()}") from None

    def type(self, line):
        os.write(self.screen, line.encode())

    def end(self):
        with suppress(OSError):
            while more := os.read(self.screen, 4096):
                self.seen += more
        return exit_code(self.pid)

    def result(self):
        assert self.end() == 0, self.seen.decode()
        return (self.folder / f"result-{self.pid}").read_text()


def in_a_clean_process(scenario):
    def test(tmp_path, kind):
        in_clean_process(partial(scenario, tmp_path, kind))

    scenario.__qualname__ += ".scenario"
    test.scenario = scenario
    return test


@pytest.mark.parametrize("kind", ["crew", "flow"])
@in_a_clean_process
def test_killed_and_run_again_it_gives_what_plain_crewai_gives(folder, kind):
    plain = Script(folder / "plain", kind, "plain").result()
    assert Script(folder, kind, "kill").end() == -signal.SIGKILL
    assert Script(folder, kind, "live").result() == plain
    # The stored result needs no model call, which would kill it.
    assert Script(folder, kind, "kill").result() == plain
    assert (folder / "paid").read_text() == "a\n"


@pytest.mark.parametrize("kind", ["crew"])
@in_a_clean_process
def test_after_ctrl_c_two_scripts_at_once_share_the_rest(folder, kind):
    first = Script(folder, kind, "hang")
    first.expect("thinking")
    os.kill(first.pid, signal.SIGINT)
    assert first.end() == 130

    second = Script(folder, kind, "hang")
    second.expect("thinking")
    third = Script(folder, kind, "kill")
    wait_until(lambda: any(".crewledger" in file.path for file in psutil.Process(third.pid).open_files()))
    (folder / "go").touch()
    assert second.result() == third.result()
    assert (folder / "paid").read_text() == "a\n"


@pytest.mark.parametrize("kind", ["asks"])
@in_a_clean_process
def test_a_terminal_is_asked_and_is_asked_nothing_twice(folder, kind):
    unattended = Script(folder, kind, "live")
    unattended.expect("no terminal to ask at")
    assert unattended.end() != 0

    interrupted = Script(folder, kind, "live", terminal=True)
    interrupted.expect("> ")
    os.kill(interrupted.pid, signal.SIGINT)
    assert interrupted.end() == 130

    first = Script(folder, kind, "live", terminal=True)
    first.expect("Which \\x1b[31mcolour?")
    first.type("blue\n")
    first.expect("Approve?")
    os.kill(first.pid, signal.SIGKILL)
    first.end()

    second = Script(folder, kind, "live", terminal=True)
    second.expect('"colour": "blue"')
    second.type("\nyes\n")
    assert second.result() == "'published in blue'"
    assert b"Which" not in second.seen


PROJECT = """
import sys

from crewai import Agent, Crew, Task
from crewai.flow.flow import Flow, listen, start
from crewai.flow.persistence import persist
from pydantic import BaseModel

from support.stock_crews import clerk


class State(BaseModel):
    text: str = ""
    tokens: int = 0
    log: list[str] = []


@persist()
class Settling(Flow[State]):
    @start()
    def note(self):
        self.state.log.append("noted")

    @listen(note)
    def settle(self):
        self.state.tokens = crew.kickoff({"a": self.state.text}).token_usage.total_tokens
        return self.state


agent = clerk()
crew = Crew(agents=[agent], tasks=[Task(description="{a}", expected_output="Text", agent=agent, human_input=True)])
flow = Settling()

from crewledger.flows import durable

assert durable(flow).kickoff({"text": sys.argv[1]}, action_id="job") is flow.state
print(flow.state.log, flow.state.tokens)
"""


def test_objects_made_before_crewledger_was_imported_survive_a_kill_and_a_question(tmp_path, world, tag):
    (tmp_path / "settle.py").write_text(PROJECT)
    environment = os.environ | {"WORLD_URL": world.url, "PYTHONPATH": str(Path(__file__).parents[2])}
    options = {"cwd": tmp_path, "env": environment, "stdin": subprocess.DEVNULL, "text": True}
    command = [sys.executable, "settle.py", script(tag, pay=tag)]
    world.hold(f"model:{tag}:1")
    with subprocess.Popen(command, **options) as first:
        world.reached(f"model:{tag}:1")
        first.kill()
    world.release(f"model:{tag}:1")

    asked = subprocess.run(command, capture_output=True, **options)
    [advised] = [line for line in asked.stderr.splitlines() if line.startswith("  crewledger feedback")]
    words = ["" if word == "TEXT" else word for word in shlex.split(advised)[1:]]
    assert crewledger(tmp_path, *words, "--demo").code == 0
    done = subprocess.run(command, capture_output=True, **options)
    assert done.stdout.splitlines()[-1:] == ["['noted'] 30"], done.stderr
    assert (world.count[f"effect:{tag}"], world.count[f"model:{tag}:0"]) == (1, 1)
