"""CrewAI is imported only where it is needed, and never run without its seams."""

import pkgutil

import pytest

from crewledger.flows import Runtime, seams
from crewledger.flows.model.errors import UnsupportedCrewAI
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
    monkeypatch.setattr(seams, "_installed", seams._installed - {"required.crews"})
    monkeypatch.delattr(Crew, "kickoff")
    with (
        pytest.raises(UnsupportedCrewAI, match=r"'required.crews'.*kickoff"),
        Runtime({"a": pytest.fail}, tmp_path) as runtime,
    ):
        runtime.start("a")


@pytest.mark.parametrize(
    ("seam", "owner", "name"),
    [
        ("speed.tls_context", "httpx", "HTTPTransport"),
        ("speed.state_classes", "crewai.flow.runtime:Flow", "_create_default_extension_state"),
        ("features.crew_replay", "crewai.utilities.task_output_storage_handler:TaskOutputStorageHandler", "reset"),
        ("speed.flow_loop", "crewai.flow.runtime:Flow", "kickoff"),
        ("speed.flow_wiring", "crewai.flow.runtime:Flow", "_condition_met"),
        ("speed.file_store", "crewai.utilities.file_store", "_run_sync"),
        ("speed.event_bus", "crewai.events.event_bus:CrewAIEventsBus", "_prepare_event"),
        ("speed.openai_sdk", "openai._base_client:BaseClient", "_process_response_data"),
        ("features.memory", "crewai.memory.storage.factory", "resolve_memory_storage"),
    ],
)
def test_a_speed_up_that_does_not_fit_is_refused_too(seam, owner, name, monkeypatch):
    seams.install()
    monkeypatch.setattr(seams, "_installed", seams._installed - {seam})
    monkeypatch.delattr(pkgutil.resolve_name(owner), name)
    with pytest.raises(UnsupportedCrewAI, match=f"'{seam}'.*{name}"):
        seams.install()
