from contextlib import ExitStack, closing

import pytest

from crewledger.flows.service.jobs import Jobs
from support.cluster import Cluster


@pytest.fixture
def cluster(world, postgres, temporal, tmp_path):
    """An empty store with no nodes yet."""
    made = Cluster(tmp_path, world.url, postgres.new_database(), temporal.address)
    yield made
    made.close()


@pytest.fixture
def url(postgres):
    return postgres.new_database()


@pytest.fixture
def connect(url):
    with ExitStack() as opened:
        yield lambda *folder, url=url, **more: opened.enter_context(closing(Jobs.connect(url, *folder, **more)))
