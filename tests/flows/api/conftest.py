import os
from unittest.mock import patch

import pytest

from crewledger.flows import Client, Runtime
from support.sidecar import TOKEN


@pytest.fixture(scope="module", params=["Runtime", "Client"])
def api(request, world, tmp_path_factory):
    if request.param == "Client":
        opened = Client(request.getfixturevalue("operated").url, TOKEN)
    else:
        with patch.dict(os.environ, WORLD_URL=world.url):
            from support.operated_crews import crews
        opened = Runtime(crews, tmp_path_factory.mktemp("api") / "state")
    with opened:
        yield opened
