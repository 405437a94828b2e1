"""CrewAI is imported only where it is needed, and never run without its seams."""

import pytest

from crewledger.flows import Runtime, seams
from crewledger.flows.errors import UnsupportedCrewAI
from support.programs import python


def test_the_http_process_and_the_ledger_import_no_crewai():
    source = """
import sys, crewledger.receipts
print("aiohttp" in sys.modules)
import crewledger.flows, crewledger.server.cli, crewledger.server.service
print("crewai" in sys.modules)
"""
    with python(source) as program:
        assert program.stdout.read().split() == ["False", "False"]


def test_a_missing_seam_is_refused_by_name_before_anything_runs(tmp_path, monkeypatch):
    from crewai import Crew

    seams.install()
    monkeypatch.setattr(seams, "_installed", seams._installed - {"crews"})
    monkeypatch.delattr(Crew, "kickoff")
    with pytest.raises(UnsupportedCrewAI, match=r"'crews'.*kickoff"), Runtime({"a": pytest.fail}, tmp_path) as runtime:
        runtime.start("a")
