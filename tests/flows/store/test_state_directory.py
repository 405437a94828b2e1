"""The two databases are opened only as the pair that they were made as."""

import shutil
import sqlite3
import stat
import subprocess
from contextlib import closing

import pytest
from crewai.flow.persistence.sqlite import SQLiteFlowPersistence

from crewledger.flows import Runtime
from crewledger.flows.demo import registry
from crewledger.flows.model.request import Request
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.store.directory import LEDGER_FILE, STATE_FILE
from crewledger.receipts import IncompatibleStore, Ledger, StoreError

either_file = pytest.mark.parametrize("name", [STATE_FILE, LEDGER_FILE])


@pytest.fixture
def folder(tmp_path):
    with closing(Jobs.open(tmp_path / "state")) as jobs:
        jobs.admit(Request("crew", "job"))
    return tmp_path / "state"


def edit(file, sql):
    with closing(sqlite3.connect(file)) as database, database:
        database.execute(sql)


@either_file
@pytest.mark.parametrize(
    "lose", [lambda file: file.unlink(), lambda file: file.write_bytes(b"")], ids=["gone", "empty"]
)
def test_a_missing_partner_is_refused_every_time(folder, name, lose):
    lose(folder / name)
    for _ in range(2):
        with pytest.raises(IncompatibleStore, match=f"{name} is missing"):
            Jobs.open(folder)


@either_file
def test_a_partner_from_another_store_is_refused(folder, tmp_path, name):
    Jobs.open(tmp_path / "other").close()
    shutil.copy(tmp_path / "other" / name, folder)
    with pytest.raises(IncompatibleStore, match="different stores"):
        Jobs.open(folder)


@either_file
def test_a_newer_format_is_refused_by_name(folder, name):
    edit(folder / name, "UPDATE meta SET value = '99' WHERE name = 'format_version'")
    with pytest.raises(IncompatibleStore, match=f"{name} has format version 99"):
        Jobs.open(folder)


@either_file
@pytest.mark.parametrize("damage", [lambda data: b"junk" * 999, lambda data: data[:5000]], ids=["overwritten", "cut"])
def test_a_damaged_file_is_named_and_left_as_it_is(folder, name, damage):
    (folder / name).write_bytes(damaged := damage((folder / name).read_bytes()))
    with pytest.raises(StoreError, match=f"{name} is damaged"):
        Jobs.open(folder)
    assert (folder / name).read_bytes() == damaged


@pytest.mark.parametrize(("state", "named"), [("'{'", "damaged"), ("json_set(state_json, '$.schema_version', 9)", "9")])
def test_an_unreadable_job_is_named(folder, state, named):
    edit(folder / STATE_FILE, f"UPDATE flow_states SET state_json = {state}")
    with closing(Jobs.open(folder)) as jobs, pytest.raises(StoreError, match=named):
        jobs.states.get("job")


def test_a_crash_between_making_the_two_is_no_loss(tmp_path):
    Ledger(tmp_path / LEDGER_FILE).close()
    with closing(Jobs.open(tmp_path)) as jobs:
        assert jobs.admit(Request("crew", "job")).phase == "queued"


def test_everything_is_private_even_after_a_careless_restore(folder):
    (folder / STATE_FILE).chmod(0o644)
    with closing(Jobs.open(folder)) as jobs:
        jobs.admit(Request("crew", "another"))
        assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))} == {0o600, 0o700}


def test_a_folder_that_others_control_is_refused(folder, tmp_path):
    (tmp_path / "link").symlink_to(folder)
    with pytest.raises(StoreError, match="symbolic link"):
        Jobs.open(tmp_path / "link")
    folder.chmod(0o770)
    with pytest.raises(StoreError, match="writable by others"):
        Jobs.open(folder)


def test_crewais_own_persistence_loads_a_job_whose_input_overwrote_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("AIP_CREWAI_STATE_DIR", str(tmp_path))
    with Runtime(registry, tmp_path) as runtime:
        job = runtime.start("support", {"order": "A-1", "id": "mine", "status": "cancelled"}, action_id="job")
    state = SQLiteFlowPersistence(str(tmp_path / STATE_FILE)).load_state(job.state_id)
    assert (state["id"], state["action_id"], state["status"]) == (job.state_id, "job", "completed")
    assert state["output"] == job.output
    with Runtime(registry, tmp_path) as runtime:
        assert runtime.inspect(job.state_id).output == job.output


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_default_directory_stays_out_of_a_projects_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "--quiet"], check=True)
    Runtime(registry).close()
    assert (tmp_path / ".crewledger" / STATE_FILE).exists()
    assert subprocess.check_output(["git", "status", "--porcelain"]) == b""
