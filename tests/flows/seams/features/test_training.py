"""A training job that is killed as its artifact lands."""

import hashlib
import sys
from pathlib import Path

import pytest

from crewledger.flows import Entry
from crewledger.flows.testing import ScriptedModel
from support.lab import JOB, die, story
from support.shapes.parts import clerk, crew_of

LESSON = {"suggestions": ["be brief"], "quality": 7.0, "final_summary": "Shorter is better."}


def pupil():
    agent = clerk("unused")
    agent.llm = ScriptedModel({"Assess the quality": [LESSON], "Settle up": ["An answer."]})
    return crew_of(agent)


@pytest.mark.parametrize("kill", ["before the version", "before the artifact", "after-effect", "after-receipt"])
def test_the_artifact_is_whole_and_the_earlier_one_is_kept_once(lab, monkeypatch, kill):
    artifact = lab.folder / "training" / "style.json"
    artifact.parent.mkdir(mode=0o700)
    artifact.write_bytes(b"earlier")
    monkeypatch.setenv("AIP_CREWAI_TRAINING_DIR", str(artifact.parent))
    renamed_into = {"before the version": artifact.name, "before the artifact": artifact.parent.name}.get(kill)

    def train(runtime):
        sys.addaudithook(
            lambda event, args: event == "os.rename" and Path(args[1]).parent.name == renamed_into and die()
        )
        runtime.start("target", {"n_iterations": 1, "artifact_name": artifact.name}, operation="train", action_id=JOB)

    lab.target = Entry(pupil, feedback=lambda *_: "shorter")
    lab.then(train, kill=kill)
    assert (artifact.read_bytes() == b"earlier") == bool(renamed_into)

    job = lab.recover()
    assert job.status == "completed", story(job)
    content = artifact.read_bytes()
    assert (job.output["sha256"], b"be brief" in content, lab.asked) == (hashlib.sha256(content).hexdigest(), True, 3)
    others = [path for path in artifact.parent.rglob("*") if path.is_file() and path != artifact]
    assert [(path.parent.parent.name, path.read_bytes()) for path in others] == [(".versions", b"earlier")]
