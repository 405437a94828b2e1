"""Each row of docs/guides/deploying.md: a project is edited while a job is open, and the job meets the new code."""

import importlib
import json
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from crewledger.flows import Entry, Runtime
from crewledger.flows.model.errors import RegistryError
from crewledger.flows.registry.entries import Registry
from crewledger.flows.runner.check import check
from crewledger.flows.service.access.audit_trail import trail
from crewledger.flows.service.jobs import Jobs
from support.lab import JOB, answer, stop
from support.sidecar import TOKEN, Sidecar

APP = '''
from pathlib import Path

from crewai import Agent, Crew, Task
from crewai.flow.flow import Flow, listen, start
from crewai.flow.persistence import persist
from crewai.project import CrewBase, agent, crew, task
from crewai.tools import tool

from crewledger.flows import Entry, effect
from crewledger.flows.testing import ScriptedModel, call, happened


class Model(ScriptedModel):
    def call(self, messages, *args, **kwargs):
        Path("prompts").open("a").write(repr(messages) + "\\n")
        return super().call(messages, *args, **kwargs)


@tool
def email(to: str) -> str:
    """Send an email."""
    happened(f"email {to}")
    return "sent"


@tool
@effect(approval=True)
def pay(to: str) -> str:
    """Pay."""
    happened(f"pay {to}")
    return "paid"


def writing():
    return Model([call("email", to="ann"), "wrote to ann"])


def host():
    return Agent(role="Host", goal="Welcome", backstory="Warm", llm=Model("hi"))


def cashier():
    model = Model([call("email", to="bob"), call("pay", to="bob"), "all done"])
    return Agent(role="Cashier", goal="Settle up", backstory="Careful", tools=[email, pay], llm=model)


def office():
    writer = Agent(role="Writer", goal="Inform", backstory="Brief", tools=[email], llm=writing())
    payer = cashier()
    tasks = [
        Task(description="Write to Ann.", expected_output="A note", agent=writer),
        Task(description="Pay Bob.", expected_output="A receipt", agent=payer),
    ]
    return Crew(agents=[writer, payer], tasks=tasks)


@CrewBase
class Configured:
    @agent
    def writer(self):
        return Agent(config=self.agents_config["writer"], tools=[email], llm=writing())

    @task
    def write(self):
        return Task(config=self.tasks_config["write"])

    @crew
    def crew(self):
        last = Task(description="Settle with Bob", expected_output="Proof", agent=cashier())
        return Crew(agents=[*self.agents, last.agent], tasks=[*self.tasks, last])


@effect
def notify(who, text="hello"):
    happened(f"notify {who} {text}")
    return f"told {who}"


@effect(approval=True)
def close():
    happened("close")
    return "closed"


class Order(Flow):
    @start()
    def first(self):
        return notify("ann")

    @listen("first")
    def second(self, _):
        notify("bob", "soon")
        return close()


class Nested(Flow):
    @start()
    def work(self):
        return office().kickoff().raw


TARGET = office
'''
FILES = {
    "app.py": APP,
    "config/agents.yaml": "writer:\n  role: Scribe\n  goal: Tell\n  backstory: >\n    Has written\n    much.\n",
    "config/tasks.yaml": "write:\n  description: >\n    Tell Ann.\n  expected_output: A line\n  agent: writer\n",
}
STATE = Path("state")
CREWLEDGER = Path(sys.executable).with_name("crewledger")
CREW_DONE = ["email ann", "email bob", "pay bob"]
FLOW_DONE = ["notify ann hello", "notify bob soon", "close"]
EXTRA = 'Task(description="Greet.", expected_output="Hi", agent=host()),'
FIRST_TASK = '        Task(description="Write to Ann."'


class Project:
    def __init__(self, lab):
        self.lab = lab
        (lab.folder / "config").mkdir()
        for name, text in FILES.items():
            (lab.folder / name).write_text(text)

    def edit(self, old, new):
        paths = [self.lab.folder / name for name in FILES]
        assert any(old in path.read_text() for path in paths)
        for path in paths:
            path.write_text(path.read_text().replace(old, new))

    def open_job(self, target="office", way="waiting"):
        """The job has sent two messages. It then waits for an approval, or is killed before it can ask for one."""
        self.edit("TARGET = office", f"TARGET = {target}")
        if way == "running":
            self.lab.start(lambda: app().TARGET(), kill="after-save:*bob*")
        else:
            assert self.run(lambda runtime: runtime.start("target", action_id=JOB)).phase == "awaiting_approval"
        assert len(self.lab.happened) == 2

    def run(self, act):
        def with_current_code(_):
            with Runtime({"target": app().TARGET}, "state") as runtime:
                result = act(runtime)
                return runtime.inspect(JOB) if hasattr(result, "action_id") else result

        self.lab.target = self.lab.target or dict
        return self.lab.then(with_current_code)

    def go_on(self):
        return self.run(lambda runtime: approve_all(runtime, runtime.recover(JOB)))

    def resume(self, **options):
        return self.run(lambda runtime: approve_all(runtime, runtime.resume(JOB, **options)))

    def check(self):
        def act(_):
            return check(Jobs.open(STATE), Registry({"target": app().TARGET}))

        return self.lab.then(act)


def app():
    sys.dont_write_bytecode = True
    sys.path.insert(0, os.getcwd())
    return importlib.import_module("app")


def approve_all(runtime, job):
    while job.phase == "awaiting_approval":
        request = runtime.approvals()[0]
        job = runtime.approve(request.approval_id, request.payload_hash, approver="Ann")
    return job


@pytest.fixture
def project(lab):
    return Project(lab)


either_way = pytest.mark.parametrize("way", ["waiting", pytest.param("running", marks=pytest.mark.slow)])
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("target", "old", "new", "way"),
    [
        ("office", "Write to Ann.", "Write to Ann!", "waiting"),
        pytest.param("office", '"Brief"', '"Brief and kind"', "running", marks=slow),
        pytest.param("Configured", "Tell Ann.", "Tell Ann, kindly.", "running", marks=slow),
        pytest.param("Configured", "role: Scribe", "role: Author", "waiting", marks=slow),
        pytest.param("Nested", "A note", "A short note", "waiting", marks=slow),
    ],
)
def test_a_finished_task_keeps_its_output(project, target, old, new, way):
    project.open_job(target, way)
    project.edit(old, new)
    job = project.go_on()

    assert (answer(job), project.lab.happened) == ("all done", CREW_DONE)
    assert len((project.lab.folder / "prompts").read_text().splitlines()) == 5


@either_way
def test_a_task_under_way_keeps_its_turns_and_gets_the_new_prompt(project, way):
    project.open_job(way=way)
    project.edit("Pay Bob.", "Pay Bob in euros.")
    project.edit("Careful", "Exact")

    assert (answer(project.go_on()), project.lab.happened) == ("all done", CREW_DONE)
    prompts = (project.lab.folder / "prompts").read_text().splitlines()
    assert len(prompts) == 5
    assert "in euros" in prompts[-1] and "Exact" in prompts[-1]


@slow
@pytest.mark.parametrize(
    "text",
    ["f\"Write to {Path('who').read_text()}.\"", "{'Ann': 'To Ann.', 'Eve': 'To Eve.'}[Path('who').read_text()]"],
)
def test_data_in_a_tasks_text_is_no_edit(project, text):
    (who := project.lab.folder / "who").write_text("Ann")
    project.edit('"Write to Ann."', text)
    project.open_job()
    who.write_text("Eve")

    assert "its description differs, and may hold data" in stop(project.go_on())
    assert (answer(project.resume(accept_changes=True)), project.lab.happened) == ("all done", CREW_DONE)


@slow
def test_a_failed_task_that_is_edited_is_asked_anew(project):
    project.edit('Task(description="Write to Ann."', 'Task(output_file="taken", description="Write to Ann."')
    project.edit('[call("email", to="ann"), "wrote to ann"]', '"wrote to ann"')
    (project.lab.folder / "taken").mkdir()
    assert project.run(lambda runtime: runtime.start("target", action_id=JOB)).status == "failed"
    (project.lab.folder / "taken").rmdir()
    project.edit("Write to Ann.", "Write to Ann!")

    assert answer(project.resume()) == "all done"
    assert "Write to Ann!" in (project.lab.folder / "prompts").read_text()


@either_way
def test_an_inserted_task_stops_the_job_until_that_is_accepted(project, way):
    project.open_job(way=way)
    project.edit(FIRST_TASK, f"        {EXTRA}\n{FIRST_TASK}")

    assert "a task was inserted" in stop(project.go_on())
    job = project.resume(accept_changes=True)
    assert [task["raw"] for task in job.output["tasks_output"]] == ["hi", "wrote to ann", "all done"]
    assert project.lab.happened == CREW_DONE
    assert "accepted_changes" in [entry.action for entry in project.run(lambda _: trail(Jobs.open(STATE))).entries]


@slow
@either_way
def test_a_removed_task_stops_the_job_until_that_is_accepted(project, way):
    project.open_job(way=way)
    project.edit(FIRST_TASK, "#")

    assert "a task was removed" in stop(project.go_on())
    assert (answer(project.resume(accept_changes=True)), project.lab.happened) == ("all done", CREW_DONE)


@slow
@either_way
def test_a_finished_step_keeps_its_result_and_later_code_is_the_new(project, way):
    project.open_job("Order", way)
    project.edit('notify("ann")', 'notify("eve")')
    project.edit("return close()", "return close().upper()")

    assert (answer(project.go_on()), project.lab.happened) == ("CLOSED", FLOW_DONE)


@either_way
def test_an_effect_with_another_argument_is_not_made_again(project, way):
    project.open_job("Order", way)
    project.edit('"soon"', '"today"')

    assert "(the argument 'text' differs)" in stop(project.go_on())
    assert (answer(project.resume(accept_changes=True)), project.lab.happened) == ("closed", FLOW_DONE)


BOB = 'notify("bob", "soon")'
ONE_BY_ONE = f'{BOB}\n        close()\n        notify("eve")'
IN_A_LOOP = 'for who in ["bob", "eve"]:\n            notify(who, "soon" if who == "bob" else "hello"), close()'


@pytest.mark.parametrize(
    ("body", "old", "new"),
    [
        (ONE_BY_ONE, ONE_BY_ONE, 'notify("eve")'),
        pytest.param(ONE_BY_ONE, ONE_BY_ONE, 'notify("eve")\n        if False:\n            notify("joe")', marks=slow),
        pytest.param(IN_A_LOOP, '["bob", "eve"]', '["eve"]', marks=slow),
    ],
    ids=["removed", "moved up", "loop"],
)
def test_a_call_does_not_take_the_record_of_another_of_its_name(project, body, old, new):
    project.edit(BOB, body)
    project.open_job("Order")
    project.edit(old, new)
    project.go_on()

    assert "resume the job to make this call too" in stop(project.resume(accept_changes=True))
    assert answer(project.resume()) == "closed"
    assert [each for each in project.lab.happened if each != "close"] == [*FLOW_DONE[:2], "notify eve hello"]


@slow
def test_an_edited_call_in_a_loop_gets_its_record_once_that_is_confirmed(project):
    project.edit(BOB, f"for _ in [1]:\n            {BOB}")
    project.open_job("Order")
    project.edit('"soon"', '"today"')
    project.go_on()

    assert stop(project.resume(accept_changes=True)).startswith("RepeatedEffect")
    assert (answer(project.resume(accept_changes=True)), project.lab.happened) == ("closed", FLOW_DONE)


@slow
@pytest.mark.parametrize(
    "task", [EXTRA, 'Task(name="greet", description="Hi.", expected_output="A note", agent=host()),']
)
def test_a_task_that_replaces_another_does_not_get_its_output(project, task):
    project.open_job()
    project.edit(FIRST_TASK, f"        {task}\n#")

    assert "another task has taken its place" in stop(project.go_on())
    job = project.resume(accept_changes=True)
    assert ([task["raw"] for task in job.output["tasks_output"]], project.lab.happened) == (
        ["hi", "all done"],
        CREW_DONE,
    )


@slow
@pytest.mark.parametrize(
    ("target", "edits"),
    [
        ("Order", {"notify(": "inform("}),
        ("Order", {"notify(": "inform(", "first": "opening"}),
        ("office", {"def email": "def mail", "[email": "[mail", '"wrote to ann"': 'call("mail", to="ann"), "ok"'}),
    ],
)
def test_a_renamed_effect_is_not_made_again(project, target, edits):
    project.open_job(target)
    for old, new in edits.items():
        project.edit(old, new)
    project.go_on()

    assert stop(project.resume(accept_changes=True)).startswith("RepeatedEffect")
    assert len(project.lab.happened) == 2


@slow
@pytest.mark.parametrize("is_same", [True, False])
def test_an_effect_that_moves_out_of_a_finished_step_is_not_made_again_unasked(project, is_same):
    project.open_job("Order")
    project.edit('return notify("ann")', "return None")
    project.edit("return close()", 'return close(), notify("ann")')

    assert "may have moved to step 'second'" in stop(project.go_on())
    assert "told ann" in answer(project.resume(accept_changes=is_same))
    assert project.lab.happened == FLOW_DONE + ([] if is_same else FLOW_DONE[:1])


@slow
def test_a_new_effect_is_made_once_it_is_accepted(project):
    project.open_job("Order")
    project.edit("class Order", '@effect\ndef log():\n    happened("log")\n\n\nclass Order')
    project.edit(BOB, f"log(), {BOB}")
    project.go_on()

    assert answer(project.resume(accept_changes=True)) == "closed"
    assert sorted(project.lab.happened) == sorted([*FLOW_DONE, "log"])


@slow
def test_an_effect_inserted_before_one_of_its_name_is_made_once_it_is_told_apart(project):
    project.open_job("Order")
    project.edit('notify("bob", "soon")', 'notify("eve"), notify("bob", "soon")')
    project.go_on()

    assert "resume the job to make this call too" in stop(project.resume(accept_changes=True))
    assert answer(project.resume()) == "closed"
    assert sorted(project.lab.happened) == sorted([*FLOW_DONE, "notify eve hello"])


@slow
@either_way
def test_a_renamed_step_runs_again_and_its_effects_do_not(project, way):
    project.open_job("Order", way)
    project.edit("first", "opening")

    assert "reached step 'opening' where the journal has step 'first'" in stop(project.go_on())
    assert (answer(project.resume(accept_changes=True)), project.lab.happened) == ("closed", FLOW_DONE)


@slow
def test_an_inserted_step_runs_once_it_is_accepted(project):
    project.open_job("Order")
    step = 'def extra(self):\n        return notify("eve")\n\n    @listen("extra")\n    def first('
    project.edit("def first(", step)

    assert "reached step 'extra'" in stop(project.go_on())
    assert answer(project.resume(accept_changes=True)) == "closed"
    assert sorted(project.lab.happened) == sorted([*FLOW_DONE, "notify eve hello"])


@slow
@pytest.mark.parametrize("body", ['notify("ann", "hi")', 'happened("plain")'])
def test_work_that_may_be_a_repeat_stops_even_after_an_acceptance(project, body):
    if "plain" in body:
        project.edit('notify("ann")', body)
    project.open_job("Order")
    project.edit("first", "opening")
    if "plain" not in body:
        project.edit('notify("ann")', body)
    project.go_on()

    assert stop(project.resume(accept_changes=True)).startswith("RepeatedEffect")
    assert len(project.lab.happened) == 2


def test_a_job_finishes_on_the_version_that_it_began_on(project):
    project.open_job('Entry(Order, version="1")')
    project.edit('Entry(Order, version="1")', 'Entry(office, version="2", previous={"1": Order})')

    def versions(runtime):
        return [[job.version for job in runtime.list(status="running", version=each)] for each in "12"]

    assert project.run(versions) == [["1"], []]
    assert (answer(project.go_on()), project.lab.happened) == ("closed", FLOW_DONE)


@slow
def test_a_job_whose_version_is_gone_stops_until_that_is_accepted(project):
    project.open_job('Entry(Order, version="1")')
    project.edit('version="1"', 'version="2"')

    assert "began on version '1'" in stop(project.go_on())
    job = project.resume(accept_changes=True)
    assert (answer(job), job.version, project.lab.happened) == ("closed", "2", FLOW_DONE)


@pytest.mark.parametrize(
    "options", [{"version": 2}, {"version": ""}, {"previous": {"1": dict}}, {"version": "1", "previous": {"1": dict}}]
)
def test_versions_are_checked(options):
    with pytest.raises(RegistryError, match="version"):
        Entry(dict, **options)


def contents(folder):
    """Of the stores and of all else that a job could write."""

    def read(path):
        if path.read_bytes()[:6] != b"SQLite":
            return path.read_bytes()
        with closing(sqlite3.connect(path)) as database:
            return list(database.iterdump())

    skipped = re.compile(r"-wal|-shm|result|lock|owners")
    return {
        path: read(path)
        for path in folder.rglob("*")
        if path.is_file() and not skipped.search(str(path.relative_to(folder)))
    }


@pytest.mark.parametrize(
    ("target", "old", "new", "verdict", "cause"),
    [
        ("office", FIRST_TASK, f"        {EXTRA}\n{FIRST_TASK}", "would stop", "a task was inserted"),
        pytest.param("office", "Write to Ann.", "Write to Ann!", "goes on", "", marks=slow),
        pytest.param(
            "persist()(Order)", "return close()", "return 1 / 0", "would stop", "ZeroDivisionError", marks=slow
        ),
        pytest.param("Order", "return close()", 'open("new", "w"), close()', "goes on", "", marks=slow),
        pytest.param("Order", 'notify("bob"', 'open("new", "w"), notify("bob"', "not checked", "new", marks=slow),
    ],
)
def test_check_says_what_would_stop_and_changes_nothing(project, target, old, new, verdict, cause):
    project.open_job(target)
    project.edit(old, new)
    before = contents(project.lab.folder)
    (job,) = project.check().jobs

    assert (job.verdict, cause in (job.cause or "")) == (verdict, True), job
    assert contents(project.lab.folder) == before


@slow
def test_the_check_command_names_a_step_that_waits_in_place(project):
    project.edit('notify("bob", "soon")', 'happened("POST example.test")')
    project.open_job("Order")
    project.edit("TARGET = Order", "TARGET = Order\nregistry = {'target': TARGET}")
    command = [
        CREWLEDGER,
        "check",
        "--registry",
        "app:registry",
        "--state-dir",
        "state",
    ]
    done = subprocess.run([*command, "--json"], cwd=project.lab.folder, capture_output=True, text=True)
    report = json.loads(done.stdout)

    assert done.returncode == 1, done.stderr
    assert report["jobs"][0]["cause"].startswith("Interrupted: interrupted in step 'second'")
    (advice,) = report["advice"]
    assert (advice["work"], advice["problem"]) == ("step 'second' (POST example.test)", "waited in place")
    assert "@effect" in advice["remedy"]


@slow
def test_the_check_command_does_not_pass_a_job_that_it_could_not_check(project):
    project.open_job("Order")
    project.edit('notify("bob"', 'open("new", "w"), notify("bob"')
    project.edit("TARGET = Order", "registry = {'target': Order}")
    command = [CREWLEDGER, "check", "--registry", "app:registry", "--state-dir", "state"]
    done = subprocess.run(command, cwd=project.lab.folder, capture_output=True, text=True)

    assert (done.returncode, "1 could not be checked" in done.stdout) == (4, True), done.stderr
    assert "Flow Execution Failed" not in done.stdout + done.stderr


@slow
@pytest.mark.parametrize("through", ["the route", "the command"])
def test_a_server_accepts_changes_and_lists_jobs_by_version(project, world, through):
    project.open_job('Entry(Order, version="1")')
    project.edit('"soon"', '"today"')
    project.edit('version="1")', 'version="1")\nregistry = {"target": TARGET}')
    stop(project.go_on())
    server = Sidecar(project.lab.folder, world.url, REGISTRY="app:registry").start()
    try:
        listed = [server.http.get("/jobs", params={"version": each}).json()["jobs"] for each in "12"]
        assert [[job["version"] for job in jobs] for jobs in listed] == [["1"], []]
        assert server.http.post(f"/jobs/{JOB}/resume", json={"accept_changes": "no"}).status_code in (400, 422)
        if through == "the route":
            server.http.post(f"/jobs/{JOB}/resume", json={"accept_changes": True}).raise_for_status()
        else:
            command = [CREWLEDGER, "resume", JOB, "--accept-changes", "--url", server.url, "--token", TOKEN]
            subprocess.run(command, cwd=project.lab.folder, check=True, capture_output=True)
        assert server.settled(JOB, 80)["output"]["raw"] == "closed"
    finally:
        server.kill()


def test_every_row_of_the_page_names_a_test_here():
    page = (Path(__file__).parents[3] / "docs/guides/deploying.md").read_text()
    rows = [line for line in page.splitlines() if line.startswith("| ")][1:]

    assert rows
    assert {re.findall(r"`(.+?)`", row)[-1] for row in rows} <= set(globals())
