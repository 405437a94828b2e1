import os
import signal
import tempfile
import uuid
from contextlib import ExitStack, closing

import pytest
from hypothesis import settings

from crewledger.flows.seams import keep_crewai_offline
from crewledger.flows.service.jobs import Jobs
from support.lab import Lab
from support.servers import Postgres, Temporal
from support.sidecar import Sidecar
from support.world import World

# A shell ignores Ctrl-C in what it runs in the background, and the programs that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

keep_crewai_offline()
_crewai_storage = tempfile.TemporaryDirectory(prefix="crewai-storage-")
os.environ["CREWAI_STORAGE_DIR"] = _crewai_storage.name

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cluster", action="store_true", help="run `sidecar` and `launch` on PostgreSQL and Temporal")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("cluster"):
        report.outcome, report.longrepr = "failed", "a cluster test may not be skipped"
    return report


def pytest_unconfigure():
    _crewai_storage.cleanup()


@pytest.fixture(scope="session")
def world():
    return World()


@pytest.fixture(scope="session")
def postgres():
    with closing(Postgres().start()) as server:
        yield server


@pytest.fixture(scope="session")
def temporal():
    with closing(Temporal().start()) as server:
        yield server


@pytest.fixture(scope="session")
def new_store(request):
    """Gives the settings of an empty store. SQLite needs none."""
    if not request.config.getoption("--cluster"):
        return dict
    postgres, temporal = map(request.getfixturevalue, ("postgres", "temporal"))
    return lambda: {"DATABASE_URL": postgres.new_database(), "TEMPORAL_ADDRESS": temporal.address}


@pytest.fixture(scope="session")
def sidecar(world, new_store, tmp_path_factory):
    """A server that tests share, and so must leave running."""
    running = Sidecar(tmp_path_factory.mktemp("sidecar"), world.url, **new_store()).start()
    yield running
    running.kill()


@pytest.fixture(scope="session")
def operated(world, tmp_path_factory):
    """A shared server on SQLite, whose registry has all that an operator meets."""
    running = Sidecar(tmp_path_factory.mktemp("operated"), world.url, REGISTRY="support.operated_crews:crews").start()
    yield running
    running.kill()


@pytest.fixture
def launch(world, new_store, tmp_path):
    """Start a server that this test may kill."""
    started, store = [], new_store()

    def start(**settings):
        started.append(Sidecar(tmp_path, world.url, **store | settings).start())
        return started[-1]

    yield start
    for running in started:
        running.kill()


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.cluster)])
def connect(request, tmp_path):
    """Opens one store, on each database in turn."""
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    with ExitStack() as opened:
        yield lambda: opened.enter_context(closing(Jobs.connect(url) if url else Jobs.open(tmp_path / "state")))


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


@pytest.fixture
def tag():
    return f"act_{uuid.uuid4().hex[:8]}"
