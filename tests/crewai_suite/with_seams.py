"""The conftest.py for CrewAI's own tests. It installs the seams, and does the set-up that their archive lacks."""

import os
from pathlib import Path

import pytest
from openai._base_client import BaseClient

from crewledger.flows import seams


def pytest_addoption(parser):
    parser.addoption("--without-seams", action="store_true", help="to tell whether a failure is ours")


def pytest_configure(config):
    # The recordings lack CrewAI's requests for a token count. It falls back on an estimate, after the SDK's retries.
    BaseClient._calculate_retry_timeout = lambda *_, **__: 0
    if not config.getoption("--without-seams"):
        seams.install()


@pytest.fixture(autouse=True)
def clean_process(tmp_path_factory, monkeypatch):
    from crewai.events import event_context
    from crewai.events.base_events import reset_emission_counter
    from crewai.events.event_bus import crewai_event_bus

    monkeypatch.setenv("CREWAI_STORAGE_DIR", str(tmp_path_factory.mktemp("storage")))
    reset_emission_counter()
    event_context._event_id_stack.set(())
    event_context._event_context_config.set(None)
    environment = dict(os.environ)
    yield
    crewai_event_bus.flush()
    with crewai_event_bus._rwlock.w_locked():
        crewai_event_bus._sync_handlers.clear()
        crewai_event_bus._async_handlers.clear()
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(scope="module")
def vcr_cassette_dir(request):
    tests = request.config.rootpath / "tests"
    return str(tests / "cassettes" / Path(request.fspath).parent.relative_to(tests))


@pytest.fixture(scope="module")
def vcr_config():
    return {
        "record_mode": "none",
        "match_on": ["method", "scheme", "host", "port", "path"],
        "before_record_response": lambda response: response,
    }
