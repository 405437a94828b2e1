"""One machine needs nothing of the `cluster` extra."""

import subprocess
import sys

import pytest

from crewledger.flows.service.jobs import Jobs
from crewledger.receipts import Ledger, StoreError

SQLITE_ONLY = """
import sys
from pathlib import Path
import crewledger.server.cli, crewledger.server.service
from crewledger.flows.service.jobs import Jobs
Jobs.open(Path("state")).ledger.apply_once("pay", {}, str)
print(sorted({"psycopg", "temporalio"} & set(sys.modules)))
"""


def test_sqlite_imports_none_of_it(tmp_path):
    assert subprocess.check_output([sys.executable, "-c", SQLITE_ONLY], cwd=tmp_path, text=True) == "[]\n"


@pytest.mark.parametrize("connect", [Jobs.connect, Ledger])
def test_a_url_without_it_names_the_extra(monkeypatch, connect):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(StoreError, match="`cluster` extra"):
        connect("postgresql:///crewledger")
