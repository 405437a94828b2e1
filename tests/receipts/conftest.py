import pytest

from crewledger.receipts import Ledger


@pytest.fixture
def path(tmp_path):
    return tmp_path / "receipts.sqlite3"


@pytest.fixture
def ledger(path):
    with Ledger(path) as opened:
        yield opened
