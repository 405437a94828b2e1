"""Jobs that are begun on one release of CrewAI and of Python, and finished on later ones."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from crewledger.flows.seams.releases import TESTED

pytestmark = pytest.mark.releases

NAMES = ("native", "text", "flow", "killed")


def test_a_job_goes_through_every_tested_release_and_repeats_nothing(environments, tmp_path):
    def run(programs, stage):
        command = [programs / "python", "-c", f"from support.upgraded_jobs import {stage}; {stage}()"]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)

    oldest, *later = environments
    begun = run(oldest, "begin")
    assert begun.returncode == -signal.SIGKILL, begun.stderr
    for programs in later:
        continued = run(programs, "approve_one_each")
        assert continued.returncode == 0, continued.stderr
    jobs = json.loads(continued.stdout.splitlines()[-1])

    assert {name: job["error"] or job["status"] for name, job in jobs.items()} == dict.fromkeys(NAMES, "completed")
    assert jobs["flow"]["output"]["raw"] == "flow 7"
    assert all(jobs[name]["output"]["pydantic"] == {"total": 7} for name in NAMES if name != "flow")
    assert all(job["crewai_versions"] == list(TESTED) for job in jobs.values())
    effects = [fact for name in NAMES for fact in (f"reserve {name}", f"charge {name}", f"charge {name} postage")]
    assert sorted((tmp_path / "facts").read_text().splitlines()) == sorted(["choose", *effects])
    # Five model calls of 15 tokens, none of them made twice.
    assert [job["usage"]["total_tokens"] for job in jobs.values()] == [75] * len(NAMES)
