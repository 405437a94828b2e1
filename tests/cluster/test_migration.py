"""At no instant of a migration can both copies of the ledger be used."""

from contextlib import closing

import pytest

from crewledger.flows.model.errors import Conflict
from crewledger.flows.model.request import Request
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.maintenance import retention
from crewledger.flows.store import to_postgres
from crewledger.flows.store.directory import LEDGER_FILE
from crewledger.receipts import IncompatibleStore, Ledger

pytestmark = pytest.mark.cluster


@pytest.fixture
def state(tmp_path):
    with closing(Jobs.open(tmp_path / "state")) as local:
        local.ledger.apply_once("pay", {}, lambda _: "paid")
    return tmp_path / "state"


def test_a_directory_that_an_idle_program_has_open_is_refused(state, url):
    with closing(Jobs.open(state)), pytest.raises(Conflict, match="stop it first"):
        to_postgres.copy_to_postgres(state, url)
    assert to_postgres.copy_to_postgres(state, url)["receipts"] == 1


def test_a_migration_that_is_cut_off_before_its_commit_serves_nothing_until_it_is_run_again(
    state, url, postgres, connect, monkeypatch
):
    record = to_postgres.record_membership

    def interrupted(*arguments):
        record(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(to_postgres, "record_membership", interrupted)
        to_postgres.copy_to_postgres(state, url)
    with pytest.raises(IncompatibleStore, match="in PostgreSQL"):
        Jobs.open(state)
    with pytest.raises(IncompatibleStore, match="crewledger migrate"):
        connect(state)
    with pytest.raises(IncompatibleStore, match="belongs to a store"):
        to_postgres.copy_to_postgres(state, postgres.new_database())
    assert to_postgres.copy_to_postgres(state, url)["receipts"] == 1
    assert to_postgres.copy_to_postgres(state, url) is None
    assert connect(state).ledger.apply_once("pay", {}, pytest.fail).result == "paid"


def test_the_ledger_that_was_left_behind_can_be_read_and_allows_no_effect(state, url):
    to_postgres.copy_to_postgres(state, url)
    with Ledger(state / LEDGER_FILE) as old:
        assert old.get("pay").result == "paid"
        with pytest.raises(IncompatibleStore, match="migrated"):
            old.apply_once("new", {}, pytest.fail)


def test_a_large_output_is_read_listed_and_erased_after_a_migration(state, url, connect):
    with closing(Jobs.open(state)) as local:
        local.admit(Request("crew", "large"))
        local.claim("large", "an owner that has left")
        local.states.change("large", "settle", lambda job, _: [job.complete({"raw": "word " * 10_000})])
    to_postgres.copy_to_postgres(state, url)
    jobs = connect(state)
    whole = jobs.states.get("large")
    assert whole.output["raw"] == "word " * 10_000
    assert jobs.states.page() == [jobs.states.brief("large")] == [whole.model_copy(update={"output": None})]

    retention.erase(jobs, "large")
    assert jobs.states.brief("large") == jobs.states.get("large")
    assert jobs.states.brief("large").content_removed == "erased"
