"""The probe that decides about a release of CrewAI which CI has not seen."""

import os
import re
from pathlib import Path

import pytest

from crewledger.flows.model.errors import UnsupportedCrewAI
from crewledger.flows.seams import releases

ROOT = Path(__file__).parents[3]
FINE = {"failure": None, "off": {}}
BROKEN = {"failure": "a tool ran twice", "off": {}}


@pytest.fixture
def unseen(monkeypatch, tmp_path):
    monkeypatch.setattr(releases, "installed", lambda: "1.15.999")
    monkeypatch.setattr(releases.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")


@pytest.fixture
def probes(unseen, monkeypatch):
    """The verdicts that the probe is still to give."""
    verdicts = []
    monkeypatch.setattr(releases, "_probe", lambda _: {**verdicts.pop(0), "off": {}})
    return verdicts


@pytest.fixture
def change_crewai(unseen, monkeypatch, tmp_path):
    """Run this source in the probe's process before anything else."""

    def change(source):
        monkeypatch.setattr(releases, "_PROBE", f"{source}\n{releases._PROBE}")

    return change


def test_the_tested_releases_are_the_oldest_allowed_and_the_locked_one():
    assert f'"crewai>={releases.TESTED[0]},' in (ROOT / "pyproject.toml").read_text()
    assert re.search(r"^crewai==(\S+)", (ROOT / "requirements.lock").read_text(), re.M)[1] in releases.TESTED


def test_a_tested_release_is_not_probed(probes, monkeypatch):
    monkeypatch.setattr(releases, "installed", lambda: releases.TESTED[0])
    assert releases.ruled_out() == {}


def test_a_failure_is_remembered_until_its_file_is_deleted(probes):
    probes += [BROKEN, BROKEN, FINE]
    for _ in range(2):
        with pytest.raises(UnsupportedCrewAI, match=r"1\.15\.999.*a tool ran twice") as refusal:
            releases.ruled_out()
    os.remove(re.search("delete (.*) to test", str(refusal.value))[1])
    assert releases.ruled_out() == releases.ruled_out() == {}
    assert probes == []


def test_a_release_that_fails_only_with_the_speed_seams_runs_without_them(probes):
    probes += [BROKEN, FINE]
    assert {name.partition(".")[0] for name in releases.ruled_out()} == {"speed"}


def test_a_cache_that_cannot_be_written_costs_only_time(probes, tmp_path):
    (tmp_path / "cache").touch()
    probes += [FINE, FINE]
    assert releases.ruled_out() == releases.ruled_out() == {}
    assert probes == []


def test_a_probe_that_dies_decides_nothing(change_crewai):
    change_crewai("raise SystemExit('out of memory')")
    with pytest.raises(UnsupportedCrewAI, match=r"did not finish \(out of memory\)"):
        releases.ruled_out()
    assert not releases._verdict_path().exists()


@pytest.mark.slow
def test_a_release_that_behaves_as_the_tested_ones_passes(unseen):
    assert releases.ruled_out() == {}


@pytest.mark.slow
def test_a_release_that_keeps_a_name_and_no_longer_calls_it_is_refused(change_crewai):
    change_crewai("""
from crewai import Flow
# The seam's wrapper of the class's method is never reached.
stock, post_init = Flow._execute_method, Flow.__init__
def init(self, *args, **kwargs):
    post_init(self, *args, **kwargs)
    vars(self)["_execute_method"] = stock.__get__(self)
Flow.__init__ = init
""")
    with pytest.raises(UnsupportedCrewAI, match="failed the test of recording and replaying"):
        releases.ruled_out()


@pytest.mark.slow
def test_a_release_that_would_mix_the_memories_of_crews_loses_only_memory(change_crewai):
    change_crewai("""
from crewai.memory.unified_memory import Memory
stock = Memory.model_post_init
def one_table(self, context):
    vars(self)["storage"] = "shared"
    stock(self, context)
Memory.model_post_init = one_table
""")
    assert releases.ruled_out() == {"features.memory": "two crews did not each have a memory of their own"}
