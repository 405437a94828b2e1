"""A scrub leaves nothing of deleted rows in a SQLite file, and harms no other row."""

import random
import re
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from crewledger.receipts.db import scrubbing
from crewledger.receipts.db.sqlite import SQLiteDatabase

_READ = 'cat "$0" "$0-wal"'


@pytest.fixture
def database(tmp_path, monkeypatch):
    monkeypatch.setattr(scrubbing, "PAGES_AT_A_TIME", 32)
    with closing(SQLiteDatabase(tmp_path / "db")) as database:
        database.change_schema(lambda change: change.run_script("CREATE TABLE rows (key TEXT PRIMARY KEY, body TEXT)"))
        yield database


def churn(database, rows, chance, changes):
    """Grow, shrink and delete rows at random, so that SQLite moves them between pages."""

    def write(transaction):
        for _ in range(changes):
            key = f"<{chance.randrange(1500) * 7919 % 10007}>"
            if chance.random() < 0.3:
                transaction.execute("DELETE FROM rows WHERE key = ?", [key])
                rows.pop(key, None)
            else:
                rows[key] = key * chance.choice([1, 5, 20, 60, 60, 1500])
                sql = "INSERT INTO rows VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET body = excluded.body"
                transaction.execute(sql, (key, rows[key]))

    database.write(write)


def keys_on_disk(database):
    # In another process, since closing the file here would drop SQLite's locks.
    stored = subprocess.run(["sh", "-c", _READ, database.path], capture_output=True, check=False).stdout
    return {key.decode() for key in re.findall(rb"<\d+>", stored)}


@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_left_of_deleted_rows(database, seed):
    rows = {}
    churn(database, rows, random.Random(seed), 6000)
    database.read("PRAGMA wal_checkpoint(TRUNCATE)")
    assert keys_on_disk(database) - set(rows), "secure_delete alone leaves copies"
    database.scrub()
    # This connection has the old pages in its cache.
    database.write(lambda transaction: transaction.execute("UPDATE rows SET body = replace(body, '<', '[')").rowcount)
    assert keys_on_disk(database) == set(rows)
    database.verify()


def test_rows_that_are_written_during_a_scrub_are_whole(database):
    rows, chance = {}, random.Random(7)
    churn(database, rows, chance, 4000)
    with ThreadPoolExecutor() as pool:
        scrubs = [pool.submit(database.scrub) for _ in range(2)]
        while not all(scrub.done() for scrub in scrubs):
            churn(database, rows, chance, 40)
        assert [scrub.result() for scrub in scrubs] == [None, None]
    database.verify()
    assert dict(map(tuple, database.read("SELECT key, body FROM rows"))) == rows


def test_a_file_that_was_written_without_secure_delete_is_written_anew(database):
    with closing(sqlite3.connect(database.path, isolation_level=None)) as old:
        old.executescript("PRAGMA secure_delete = OFF; PRAGMA user_version = 0")
        old.executemany("INSERT INTO rows VALUES (?, ?)", [("<1>", "<1>" * 9000), ("<2>", "<2>")])
        old.execute("DELETE FROM rows WHERE key = '<1>'")
    database.scrub()
    assert keys_on_disk(database) == {"<2>"}
    assert database.read("PRAGMA user_version")[0][0] == 1


def test_a_file_with_auto_vacuum_is_not_damaged(database):
    with closing(sqlite3.connect(database.path, isolation_level=None)) as operator:
        operator.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
    # Enough pages for a second pointer map, which then starts with the same byte as a page of a table.
    rows = [("large", "x" * 3_000_000), *((f"<{number}>", "x" * 3000) for number in range(200))]
    database.write(lambda transaction: transaction.executemany("INSERT INTO rows VALUES (?, ?)", rows).rowcount)
    database.scrub()
    database.verify()
