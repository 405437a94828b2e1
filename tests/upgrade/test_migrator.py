"""A store of the first release reaches today's format whole, however the migration is disturbed."""

import os
import re
import shutil
import signal
import sqlite3
import uuid
from contextlib import ExitStack, closing
from itertools import count

import pytest

from crewledger.flows.service.jobs import Jobs
from crewledger.flows.store.directory import LEDGER_FILE, STATE_FILE
from crewledger.receipts import IncompatibleStore
from crewledger.receipts.db import migrator
from support.programs import python
from support.servers import query

OPEN = """
import sys
from pathlib import Path
try:  # The name in release 0.1.0.
    from crewledger.flows.jobs import Jobs
except ImportError:
    from crewledger.flows.service.jobs import Jobs
def open_store(place):
    return Jobs.connect(place) if "://" in place else Jobs.open(Path(place))
"""
FILL = """
from crewledger.flows.job import Usage
from crewledger.flows.request import Request
from crewledger.flows.store.records import Record, write_records
from crewledger.receipts import codec
jobs = open_store(sys.argv[1])
job = jobs.admit(Request("crew", "job", {}))
look_alike = {"class": "crewledger.flows.job:Usage", "$": "model"}
value = [Usage(total_tokens=7), look_alike]
jobs.ledger.apply_once("pay", value, lambda key: value)
record = Record(1, "step", "step", "step", 1, 0.0, body={"result": codec.encode(value)})
jobs.database.write(lambda transaction: write_records(transaction, [record.row(job.id)]))
"""
# For each line of input, a child opens that store and is killed as it is about to send its nth statement.
KILL_AT_STATEMENT = """
import itertools, os, signal, sqlite3
def die_at(nth):
    sent = itertools.count(1)
    def note(*_):
        if next(sent) == nth:
            os.kill(os.getpid(), signal.SIGKILL)
    connect = sqlite3.connect
    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(note)
        return connection
    sqlite3.connect = traced
    if "://" in place:
        wait = psycopg.Connection.wait
        psycopg.Connection.wait = lambda *arguments, **options: note() or wait(*arguments, **options)
for line in sys.stdin:
    place, nth = line.split()
    if "://" in place:
        import psycopg
    if not (child := os.fork()):
        die_at(int(nth))
        open_store(place)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


class Directories:
    def __init__(self, folder):
        self._folder = folder

    def new(self, copy_of=None):
        place = str(self._folder / uuid.uuid4().hex)
        return shutil.copytree(copy_of, place) if copy_of else place

    def open(self, place):
        return closing(Jobs.open(self._folder / place))

    def dump(self, place, *, rows=True):
        """Each database as the statements that would make it again, read without crewledger."""
        dumps = []
        for name in (LEDGER_FILE, STATE_FILE):
            with closing(sqlite3.connect(os.path.join(place, name))) as database:
                dumps.append([line for line in database.iterdump() if rows or not line.startswith("INSERT")])
        return dumps


class Databases:
    def __init__(self, postgres):
        self._postgres = postgres

    def new(self, copy_of=None):
        return self._postgres.new_database(f"TEMPLATE {copy_of.rpartition('/')[2]}" if copy_of else "")

    def open(self, place):
        return closing(Jobs.connect(place))

    def dump(self, place, *, rows=True):
        """A copy is a restore, after which a job is held for review. So only the migrated rows are compared."""
        tables = {"crewledger_receipts": "receipts", "crewledger_state": "journal"}
        return [
            [
                *(sorted(query(place, sql.format(schema))) for sql in self._CATALOGUE),
                *query(place, f"SELECT value FROM {schema}.meta WHERE name = 'format_version'"),
                *(query(place, f"SELECT * FROM {schema}.{table}") if rows else ()),
            ]
            for schema, table in tables.items()
        ]

    _CATALOGUE = (
        "SELECT concat_ws(' ', table_name, ordinal_position, column_name, data_type, is_nullable, column_default, "
        "collation_name, is_identity) FROM information_schema.columns WHERE table_schema = '{}'",
        "SELECT indexdef FROM pg_indexes WHERE schemaname = '{}'",
        "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE connamespace = '{}'::regnamespace",
        "SELECT pg_get_triggerdef(t.oid) FROM pg_trigger t JOIN pg_class c ON c.oid = tgrelid "
        "WHERE relnamespace = '{}'::regnamespace",
    )


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.cluster)])
def stores(request, tmp_path_factory):
    on_files = request.param == "sqlite"
    return (
        Directories(tmp_path_factory.mktemp("stores")) if on_files else Databases(request.getfixturevalue("postgres"))
    )


@pytest.fixture(scope="module")
def released(release, stores):
    """A store of format 1, which tests copy and never open."""
    release.run(f"{OPEN}{FILL}jobs.close()", place := stores.new())
    return place


def migrated(stores, place, **options):
    with stores.open(place):
        return stores.dump(place, **options)


def test_migrating_what_the_release_made_gives_the_schema_of_a_fresh_install(stores, released):
    """The release built its tables from its own files, so an edit to a released migration shows here."""
    fresh = migrated(stores, stores.new(), rows=False)
    assert migrated(stores, stores.new(released), rows=False) == fresh
    assert stores.dump(released, rows=False) != fresh


def test_our_classes_are_renamed_and_no_hash_or_text_of_the_user_changes(stores, released):
    from crewledger.flows.model.views import Usage

    value = [Usage(total_tokens=7), {"class": "crewledger.flows.job:Usage", "$": "model"}]
    with stores.open(stores.new(released)) as jobs:
        receipt = jobs.ledger.apply_once("pay", value, lambda key: pytest.fail("performed again"))
        [record] = jobs.records(jobs.states.get("job"))
    assert (receipt.payload, receipt.result) == (value, value)
    assert record.format == 1
    for stored in (receipt.payload_json, receipt.result_json, str(record.body)):
        assert re.findall(r"crewledger[\w.]*:Usage", stored) == ["crewledger:Usage", "crewledger.flows.job:Usage"]


def killed_at_each_statement(new_place):
    with python(OPEN + KILL_AT_STATEMENT) as opener:
        for nth in count(1):
            print(place := new_place(), nth, file=opener.stdin, flush=True)
            if (code := int(opener.stdout.readline())) == 0:
                return
            assert code == -signal.SIGKILL
            yield place


def test_a_kill_at_any_statement_leaves_each_database_in_one_format_or_the_other(stores, released):
    old, new = stores.dump(released), migrated(stores, stores.new(released))
    seen = set()
    for place in killed_at_each_statement(lambda: stores.new(released)):
        seen.add(
            tuple(
                [before, after].index(now) + 1 for before, after, now in zip(old, new, stores.dump(place), strict=True)
            )
        )
        assert migrated(stores, place) == new
    assert seen == {(1, 1), (2, 1), (2, 2)}


@pytest.mark.slow
def test_a_kill_at_any_statement_of_a_fresh_install_does_not_look_like_a_loss(stores):
    fresh = migrated(stores, stores.new(), rows=False)
    results = [migrated(stores, place, rows=False) for place in killed_at_each_statement(stores.new)]
    assert len(results) > 20
    assert all(result == fresh for result in results)


@pytest.mark.parametrize("fresh", [False, True], ids=["migration", "install"])
def test_processes_that_start_at_once_all_open_the_same_store(stores, released, fresh):
    place = stores.new(None if fresh else released)
    source = f"{OPEN}print(flush=True); input(); print(open_store(sys.argv[1]).ledger.store_id)"
    with ExitStack() as running:
        processes = [running.enter_context(python(source, place)) for _ in range(4)]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            print(file=process.stdin, flush=True)
        assert len({process.stdout.read() for process in processes}) == 1
        assert [process.wait() for process in processes] == [0] * 4
    assert stores.dump(place, rows=not fresh) == migrated(stores, stores.new(released), rows=not fresh)


def test_a_store_in_which_the_release_is_at_work_is_left_alone_until_that_stops(release, stores, monkeypatch):
    with release.start(f"{OPEN}{FILL}print(flush=True); input(); jobs.close()", place := stores.new()) as older:
        older.stdout.readline()
        before = stores.dump(place)
        monkeypatch.setattr(migrator, "WAIT_FOR_OLDER_PROCESSES", 0)
        with pytest.raises(IncompatibleStore, match="an older crewledger is still using it"):
            stores.open(place)
        assert stores.dump(place) == before
        older.communicate("\n")
    assert migrated(stores, place) != before


def test_the_release_refuses_a_store_that_has_been_migrated(release, stores, released):
    migrated(stores, place := stores.new(released))
    with pytest.raises(AssertionError, match="has format version 2"):
        release.run(f"{OPEN}open_store(sys.argv[1])", place)


def test_a_pair_with_one_database_of_a_newer_format_is_left_as_it_was(release, stores):
    newer = "jobs.database.write(lambda t: t.execute(\"UPDATE meta SET value = '99' WHERE name = 'format_version'\"))"
    release.run(f"{OPEN}{FILL}{newer}; jobs.close()", place := stores.new())
    before = stores.dump(place)
    with pytest.raises(IncompatibleStore, match="has format version 99"):
        stores.open(place)
    assert stores.dump(place) == before


def test_a_job_that_the_release_stored_with_a_number_as_its_reason_can_be_read(release, stores):
    release.run(f"{OPEN}{FILL}jobs.request_stop('job', 'cancel', 404); jobs.close()", place := stores.new())
    with stores.open(place) as jobs:
        assert jobs.states.get("job").cancel_reason == "404"


def test_a_backup_that_the_release_took_opens(release, tmp_path):
    back_up = "from crewledger.flows.upkeep.backup import back_up; back_up(jobs, Path(sys.argv[2]))"
    release.run(OPEN + FILL + back_up, tmp_path / "state", tmp_path / "backup")
    with closing(Jobs.open(tmp_path / "backup")) as jobs:
        assert_restored(jobs)


@pytest.mark.cluster
def test_a_dump_of_the_release_opens(release, postgres):
    release.run(f"{OPEN}{FILL}jobs.close()", original := postgres.new_database())
    postgres.restore(restored := postgres.new_database(), postgres.dump(original))
    with closing(Jobs.connect(restored)) as jobs:
        assert_restored(jobs)


def assert_restored(jobs):
    job = jobs.states.get("job")
    assert (job.phase, job.error.type) == ("needs_review", "Restored")
    assert [record.format for record in jobs.records(job)] == [1]
    assert jobs.resume("job").phase == "queued"
