import pytest

from support.cluster import Cluster


@pytest.fixture
def cluster(world, postgres, temporal, tmp_path):
    """An empty store with no nodes yet."""
    made = Cluster(tmp_path, world.url, postgres.new_database(), temporal.address)
    yield made
    made.close()
