"""What a new user does first: the demo, an install, and a project from CrewAI's own templates."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.offline import guard
from support.sidecar import Sidecar
from support.world import script

CHECKOUT = Path(__file__).parents[3]
BIN = Path(sys.executable).parent


def call(*command, **options):
    ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.mark.skipif(not shutil.which("curl"), reason="the line that the demo prints is for curl")
def test_the_demo_prints_a_line_that_works_and_pays_once(tmp_path):
    (folder := tmp_path / "a user's folder").mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    attempts = guard(env, tmp_path / "guard")
    command = [BIN / "crewledger", "serve", "--demo", "--port", "0"]
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True) as demo:
        try:
            line = next(line for line in demo.stdout if line.startswith("curl "))
            first, again = (call("sh", "-c", line, env=env) for _ in range(2))
            publish = {"crew_id": "publish", "action_id": "post-1", "input": {"topic": "Moss", "operation_id": "p-1"}}
            published = call("sh", "-c", f"{line.partition(' -d ')[0]} -d '{json.dumps(publish)}'", env=env)
        finally:
            demo.terminate()
    refund, article = map(json.loads, (folder / ".crewledger" / "demo-effects.jsonl").read_text().splitlines())
    assert first == again and "event: chunk" in first and refund["reference"] in first.partition("event: completed")[2]
    assert article["article"] in published.partition("event: completed")[2]
    assert attempts() <= {"127.0.0.1"}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_serves_a_plain_crew(launch, world, tmp_path, tag, source):
    copy, venv = tmp_path / "copy", tmp_path / "venv"
    shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        [package] = tmp_path.glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
        for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
            call("git", *identity, *step, cwd=copy)
        package = f"git+{copy.as_uri()}"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    call(sys.executable, "-m", "pip", "--python", venv / "bin" / "python", "install", "--no-deps", package)
    shutil.rmtree(copy)
    # The dependencies are borrowed. A folder named in a .pth file has its own .pth files, and so the checkout, ignored.
    [site] = venv.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shipped = {path.relative_to(site / "crewledger") for path in (site / "crewledger").rglob("*")}
    sources = [path for name in ("receipts", "flows", "server") for path in (CHECKOUT / name).rglob("[!.]*.*")]
    assert {path.relative_to(CHECKOUT) for path in sources if path.suffix != ".pyc"} - shipped == set()

    server = launch(command=str(venv / "bin" / "aip-crewai-sidecar"))
    assert [server.run(tag, {"a": script(tag, pay=tag)}).raise_for_status().json()["raw"]] == world.answers[tag]


TEMPLATES = {
    "json": ([], "from crewai.project.crew_loader import load_crew", "lambda: load_crew('crew.jsonc')[0]"),
    "classic": (["--classic"], "from research.crew import Research", "Research"),
}


@pytest.mark.slow
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_project_from_crewai_create_streams_its_answer(world, tmp_path, tag, template):
    flags, imports, entry = TEMPLATES[template]
    # CREWAI_DMN takes the wizard's defaults.
    env = os.environ | {"HOME": str(tmp_path), "CREWAI_DMN": "1"}
    guard(env, tmp_path / "guard-of-create")
    call(BIN / "crewai", "create", "crew", "research", "--skip-provider", *flags, cwd=tmp_path, env=env)
    project = tmp_path / "research"
    (project / "registry.py").write_text(f"{imports}\n\ncrews = {{'research': {entry}}}\n")
    server = Sidecar(project, world.url, REGISTRY="registry:crews")
    server.env["PYTHONPATH"] = "src"
    attempts = guard(server.env, tmp_path / "guard")
    server.start()
    try:
        for action in (tag, f"{tag}-again"):
            events = list(server.stream(action, {"topic": "Moss", "current_year": "2026"}, "research"))
            assert events[-1]["event"] == "completed", server.http.get(f"/jobs/{action}/timeline").text
            output = events[-1]["data"]
            streamed = "".join(event["data"]["content"] for event in events if event["event"] == "chunk")
            assert streamed == "".join(task["raw"] for task in output["tasks_output"])
            assert output["raw"] in world.answers["unscripted"]
    finally:
        server.kill()
    assert attempts() == {"127.0.0.1"}
