from contextlib import closing

import pytest

from support.receiver import Receiver


@pytest.fixture
def receiver():
    with closing(Receiver()) as running:
        yield running
