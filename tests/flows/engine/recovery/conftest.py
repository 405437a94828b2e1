from contextlib import closing

import pytest

from crewledger.flows.service.jobs import Jobs


@pytest.fixture
def store(request, tmp_path):
    """A store on SQLite. For a test that also takes `connect`, one on each database in turn."""
    if "connect" in request.fixturenames:
        yield request.getfixturevalue("connect")()
    else:
        with closing(Jobs.open(tmp_path / "state")) as jobs:
            yield jobs
