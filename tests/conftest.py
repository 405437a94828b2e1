import os
import tempfile
import uuid

import pytest
from hypothesis import settings

from crewledger.flows.seams import keep_crewai_offline
from support.lab import Lab
from support.sidecar import Sidecar
from support.world import World

keep_crewai_offline()
_crewai_storage = tempfile.TemporaryDirectory(prefix="crewai-storage-")
os.environ["CREWAI_STORAGE_DIR"] = _crewai_storage.name

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_unconfigure():
    _crewai_storage.cleanup()


@pytest.fixture(scope="session")
def world():
    return World()


@pytest.fixture(scope="session")
def sidecar(world, tmp_path_factory):
    """A server that tests share, and so must leave running."""
    running = Sidecar(tmp_path_factory.mktemp("sidecar"), world.url).start()
    yield running
    running.kill()


@pytest.fixture
def launch(world, tmp_path):
    """Start a server that this test may kill."""
    started = []

    def start(**settings):
        started.append(Sidecar(tmp_path, world.url, **settings).start())
        return started[-1]

    yield start
    for running in started:
        running.kill()


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


@pytest.fixture
def tag():
    return f"act_{uuid.uuid4().hex[:8]}"
