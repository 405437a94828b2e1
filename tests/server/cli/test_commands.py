"""The commands of a Flow author."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest

from support.commands import crewledger

PUBLISH = ("start", "publish", "--topic", " Durable \t agents ", "--operation-id", " post-1 ")
APP = """
import os, subprocess, threading
from crewai.flow.flow import Flow, listen, start
from crewledger.flows import resumable

class Echo(Flow):
    @start()
    def echo(self):
        print("noise")
        subprocess.run(["echo", "a child's noise"])
        return {name: value for name, value in self.state.items() if name != "id"}

class Broken(Flow):
    @start()
    def divide(self):
        raise ValueError("bad \\x1b[2J[red]text")

@resumable
class Unsafe(Flow):
    @start()
    def send_mail(self):
        with open("outbox", "a") as outbox:
            outbox.write(open("letter").read())

class Endless(Flow):
    @start()
    def first(self):
        pass

    @listen(first)
    def ask(self):
        from crewledger.flows.testing import ScriptedModel
        ScriptedModel(lambda _: (print("asking", flush=True), threading.Event().wait())).call("?")

registry = {"echo": Echo, "broken": Broken, "unsafe": Unsafe, "endless": Endless, "publish": Echo}
"""


@pytest.fixture
def run(tmp_path):
    return partial(crewledger, tmp_path)


@pytest.fixture
def app(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    return partial(crewledger, tmp_path, AIP_CREWAI_REGISTRY="app:registry")


def outside(folder):
    return (folder / ".crewledger" / "demo-effects.jsonl").read_text().splitlines()


def test_a_crash_after_the_receipt_is_resumed_without_publishing_again(run, tmp_path):
    crashed = run(*PUBLISH, "--crash-at", "after-receipt", "--json")
    state_id = crashed.json["state_id"]
    assert crashed.code == 3

    seen = run("inspect", f" {state_id} ", "--json").json
    assert (seen["state"]["stage"], seen["interrupted"], len(seen["receipts"])) == ("prepared", True, 1)
    assert [entry["name"] for entry in seen["timeline"]][1:] == ["prepare", "publish", "publish_article"]
    assert run("inspect", state_id, "--json").json == seen
    assert "interrupted" in run("list", "--crew", " publish ").out.split()

    resumed = run("resume", state_id, "--json")
    assert (resumed.code, resumed.json["state_id"]) == (0, state_id)
    assert resumed.json["output"]["raw"] == "Published: Durable agents"
    assert [effect["recovered"] for effect in resumed.json["effects"]] == [True]
    assert {"done", "replayed", "recovered"} <= set(run("inspect", state_id).out.split())

    forked = run("fork", state_id, "--from-step", "publish", "--json").json
    assert forked["status"] == "completed"
    assert forked["state_id"] != state_id

    conflict = run("start", "publish", "topic=Other", "operation_id=post-1")
    assert conflict.code == 1
    assert "PayloadConflict" in conflict.out
    assert len(outside(tmp_path)) == 1

    page = run("list", "--status", "completed", "--limit", 1, "--json").json
    rest = run("list", "--status", "completed", "--cursor", page["next_cursor"], "--json").json
    assert [job["state_id"] for job in page["jobs"] + rest["jobs"]] == [forked["state_id"], state_id]


def test_an_uncertain_effect_must_be_resolved_before_a_resume(run, tmp_path):
    point = "after-effect:refund/refund(order='7')"
    assert run("start", "support", "--order", 7, "--action-id", "a", "--crash-at", point).code == 3
    [receipt] = run("inspect", "a", "--json").json["receipts"]
    assert f"crewledger resolve {receipt['receipt_id']}" in run("inspect", "a").out

    refused = run("resume", "a")
    assert refused.code == 2
    assert receipt["receipt_id"] in refused.err
    assert run("resolve", receipt["receipt_id"], "applied", "--not-applied").code == 2
    assert run("resolve", receipt["receipt_id"], "applied", "--result-json", '{"broken"').code == 2
    assert run("resolve", receipt["receipt_id"], "--outcome", "applied", "--result", "RF-1").code == 0
    assert "RF-1" in run("resume", "a", "--json").json["output"]["raw"]
    assert len(outside(tmp_path)) == 1


def test_shared_flags_may_come_before_the_command(run):
    job = run("--state-dir", "demo", "--json", *PUBLISH).json

    assert run("--json", "--state-dir=demo", "inspect", "--", job["action_id"]).json["status"] == "completed"
    assert run("--state-dir").code == 2


def test_a_point_that_is_never_reached_kills_nothing(run):
    ran = run(*PUBLISH, "--crash-at", "before-model")
    assert (ran.code, "never reached before-model" in ran.err) == (0, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_inputs_come_from_files_and_flags_and_stdout_is_json_alone(app, tmp_path, encoding):
    (tmp_path / "in.json").write_text('{\r\n"a": "é", "b": 1}', encoding=encoding)

    ran = app("start", "echo", "--inputs", "in.json", "-i", "b:=[2]", "-i", '{"c": 3}', "--d-e=-4", "f=x=y", "--json")

    assert ran.json["output"]["json_dict"] == {"a": "é", "b": [2], "c": 3, "d_e": "-4", "f": "x=y"}
    assert "a child's noise" in ran.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("start", "mine"), "AIP_CREWAI_REGISTRY"),
        (("start", "mine", "--demo"), "the registry has support, publish"),
        (("start", "publish", "--registry", "missing:registry"), "cannot load the registry"),
        (("start", "publish", "--registry", "builtins:dict"), "is empty"),
        (("start", "publish", "--acton-id", "a"), "write --action-id"),
        (("start", "publish", "--topic"), "needs a value"),
        (("start", "publish", "--topic", "two", "words"), "unexpected argument 'words'"),
        (("start", "publish", "--inputs", "missing.json"), "cannot read the inputs file"),
        (("start", "publish", "--inputs", '{"a": 1, "a": 2}'), "more than once"),
        (("start", "publish", "--inputs", "[1]"), "JSON object"),
        (("start", "publish", "--inputs", '{"a": NaN}'), "input"),
        (("--url", "http://127.0.0.1:1", "start", "publish"), "takes no --url"),
        (("start", "publish", "--url=http://127.0.0.1:1", "--token", "secret"), "takes no --url"),
        (("token", "create", "me", "--role", "caller", "--url", "http://127.0.0.1:1"), "takes no --url"),
        (("start", "publish", "--crash-at", "noon"), "is no crash point"),
        *(((command, "nobody"), "'nobody'") for command in ("resume", "fork", "inspect")),
    ],
)
def test_a_refusal_names_its_cause_and_creates_nothing(run, tmp_path, arguments, cause):
    ran = run(*arguments, "--json")

    assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1)
    assert cause in ran.err
    assert list(tmp_path.iterdir()) == []


def test_a_failure_exits_1_and_its_text_cannot_steer_the_terminal(app):
    failed, seen = app("start", "broken", "--action-id", "b"), app("inspect", "b")

    assert (failed.code, seen.code) == (1, 0)
    assert "Traceback" in seen.out
    assert [line.split()[-1] for line in seen.out.splitlines() if line.startswith("  File")] == ["divide"]
    for text in (failed.out, seen.out):
        assert "bad \\x1b[2J[red]text" in text
        assert "\x1b" not in text


def test_a_job_of_the_users_is_never_given_to_the_demo(app, run):
    assert app(*PUBLISH, "--action-id", "mine", "--crash-at", "before-step").code == 3

    refused = run("resume", "mine")

    assert (refused.code, "AIP_CREWAI_REGISTRY" in refused.err) == (2, True)


def test_a_job_of_the_demo_is_known_as_such_before_its_first_record(run):
    assert run(*PUBLISH, "--action-id", "theirs", "--crash-at", "before-step").code == 3
    assert run("resume", "theirs").code == 0


def test_reading_commands_import_no_crewai_and_create_nothing(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "crewledger.server", "list", "--json"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)

    assert json.loads(ran.stdout)["jobs"] == []
    assert not {"crewai", "aiohttp"} & set(ran.stderr.split())
    assert list(tmp_path.iterdir()) == []


def test_a_sweep_of_an_unsafe_flow_exits_1_and_names_the_step(app, tmp_path):
    (tmp_path / "letter").write_text("hello")

    ran = app("sweep", "unsafe", "--copy", "letter", "--point", "*-step", "--json")

    assert (ran.code, ran.json["recovered"], ran.json["wrong"]) == (1, 1, 1)
    assert "step 'send_mail'" in ran.json["points"][1]["reason"]


@pytest.mark.slow
def test_a_terminal_shows_progress_and_ctrl_c_leaves_a_job_to_resume(app, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "crewledger.server", "start", "endless", "--registry", "app:registry"]
    shown = b""
    with subprocess.Popen(
        [*command, "--action-id", "e"], cwd=tmp_path, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        while b"asking" not in shown:
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        with suppress(OSError):
            while block := os.read(ours, 4096):
                shown += block
    os.close(ours)

    assert process.returncode == 130
    assert b"step first" in shown
    assert b"crewledger resume e" in shown
    assert app("inspect", "e", "--json").json["error"]["type"] == "Interrupted"


@pytest.mark.slow
def test_the_demo_plays_its_story(run, tmp_path):
    ran = run("demo")

    assert ran.code == 0, ran.err
    assert ran.out.index("(exit code 3)") < ran.out.index("recovered") < ran.out.index("PayloadConflict")
    assert ran.out.endswith("received: 1\n")
    assert list(tmp_path.iterdir()) == []
