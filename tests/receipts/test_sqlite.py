"""What SQLite and the file system must give for a commit to be safe."""

import errno
import fcntl
import os
import sqlite3
import sys

import portalocker
import pytest

from crewledger.receipts import Ledger, StoreError
from crewledger.receipts.db.files import sync_to_disk


def test_an_old_sqlite_is_refused_before_anything_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with pytest.raises(StoreError, match=r"needs SQLite 3\.35\.0 or newer, and this Python has 3\.34\.1"):
        Ledger(tmp_path / "ledger")
    assert list(tmp_path.iterdir()) == []


def test_no_other_writer_can_commit_during_the_checkpoint_after_a_full_disk(tmp_path, monkeypatch):
    locks, connect, locked_out = tmp_path / "ledger-locks", sqlite3.connect, []

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            with (locks / "writing").open("ab") as file:
                try:
                    portalocker.lock(file, portalocker.LOCK_EX | portalocker.LOCK_NB)
                except portalocker.LockException:
                    locked_out.append(statement)

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(try_to_write)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    with Ledger(tmp_path / "ledger") as ledger:
        (locks / "full").touch()
        ledger.database.check()
    assert locked_out == ["PRAGMA wal_checkpoint"]


@pytest.mark.parametrize(("error", "expected"), [(0, ["full"]), (errno.ENOTSUP, ["fsync"]), (errno.EIO, ["raised"])])
def test_macos_is_asked_for_a_full_sync(tmp_path, monkeypatch, error, expected):
    done = []

    def control(_descriptor, command):
        assert command == fcntl.F_FULLFSYNC
        if error:
            raise OSError(error, "refused")
        done.append("full")

    with monkeypatch.context() as macos:
        macos.setattr(sys, "platform", "darwin")
        macos.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        macos.setattr(fcntl, "fcntl", control)
        macos.setattr(os, "fsync", lambda _: done.append("fsync"))
        try:
            sync_to_disk(tmp_path)
        except OSError:
            done.append("raised")
    assert done == expected
