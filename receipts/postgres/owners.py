"""Who is still at work, on any node.

An owner is a locked file on its own node, and a row that the node renews for as long as the lock is held. Only that
node can see the lock go, so only it can declare the owner dead, which it does by deleting the row. An owner whose row
has gone stale is neither alive nor dead: its node may be off, or frozen, or cut off and still paying someone.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from crewledger.receipts.database import Row
from crewledger.receipts.errors import StoreError
from crewledger.receipts.owners import Owner, Owners
from crewledger.receipts.postgres.connections import Connection, Connections

OWNERS_TABLE = """
CREATE TABLE owners (token TEXT PRIMARY KEY, node TEXT NOT NULL, renewed_at TIMESTAMPTZ NOT NULL DEFAULT now());
CREATE INDEX owners_of_node ON owners (node);
"""
RENEW_SECONDS = 1.0
#: An owner that nobody has vouched for in this time is presumed gone.
LEASE_SECONDS = 7.0


class NodeOwners:
    def __init__(self, connections: Connections, schema: str, folder: Path | None, *, vouch: bool = True) -> None:
        """Without a `folder`, the process is a node of its own. `vouch` is false where another process does that."""
        self._connections, self._schema, self._given = connections, schema, folder
        self._vouches = vouch
        self._voucher: threading.Thread | None = None
        self._starting = threading.RLock()
        self._closed = threading.Event()
        self._registered: set[str] = set()

    @cached_property
    def node(self) -> str:
        """A copy of the folder holds none of its locks, so it must count as another node: hence the inode."""
        path = self._folder / "identity"
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            path.write_text(uuid.uuid4().hex)
        status = path.stat()
        return hashlib.sha256(f"{path.read_text()} {status.st_ino} {status.st_ctime_ns}".encode()).hexdigest()[:16]

    def take(self) -> Owner:
        with self._starting:
            locks, node = self._locks, self.node
            if self._vouches:
                self.keep_vouching()
        owner = locks.take()
        if owner.token not in self._registered:
            self._execute("INSERT INTO owners (token, node) VALUES (%s, %s) ON CONFLICT DO NOTHING", owner.token, node)
            self._registered.add(owner.token)
        return owner

    def give_back(self, owner: Owner) -> None:
        self._locks.give_back(owner)

    def alive(self, token: str | None) -> bool:
        return self._is_alive(token) is True

    def dead(self, token: str | None) -> bool:
        return self._is_alive(token) is False

    def keep_vouching(self) -> None:
        if not (self._voucher and self._voucher.is_alive()):
            self._voucher = threading.Thread(target=self._vouch_until_closed, name="crewledger-owners", daemon=True)
            self._voucher.start()

    def vouch(self, *, patient: bool = True) -> None:
        """Renew this node's living owners, and declare the others dead."""
        rows = self._execute("SELECT token FROM owners WHERE node = %s", self.node, patient=patient)
        if tokens := [row["token"] for row in rows]:
            living = [token for token in tokens if self._locks.alive(token)]
            self._execute(
                "WITH dead AS (DELETE FROM owners WHERE token = ANY(%s)) "
                "UPDATE owners SET renewed_at = clock_timestamp() WHERE token = ANY(%s)",
                list(set(tokens) - set(living)),
                living,
                patient=patient,
            )

    def close(self) -> None:
        if not self._closed.is_set() and "_locks" in vars(self):
            self._closed.set()
            self._locks.close()
            if self._voucher:
                with suppress(StoreError):
                    self.vouch(patient=False)

    @cached_property
    def _folder(self) -> Path:
        if self._given is None:
            self._scratch = tempfile.TemporaryDirectory(prefix="crewledger-node-")
            return Path(self._scratch.name)
        self._given.mkdir(mode=0o700, exist_ok=True)
        return self._given

    @cached_property
    def _locks(self) -> Owners:
        return Owners(self._folder / "owners")

    def _is_alive(self, token: str | None) -> bool | None:
        """None when nobody can tell."""
        rows = token and self._execute(
            "SELECT node, now() - GREATEST(renewed_at, pg_postmaster_start_time()) < %s AS fresh "
            "FROM owners WHERE token = %s",
            timedelta(seconds=LEASE_SECONDS),
            token,
        )
        if not rows:
            return False
        if (self._given or self._registered) and rows[0]["node"] == self.node:
            if self._locks.alive(token):
                return True
            # Its job may be on another node before the next renewal.
            self._execute("DELETE FROM owners WHERE token = %s", token)
            return False
        # What kept this process from the database may have kept the other node from it too.
        return rows[0]["fresh"] or time.monotonic() - self._connections.last_failure < LEASE_SECONDS or None

    def _vouch_until_closed(self) -> None:
        while not self._closed.is_set():
            with suppress(StoreError, OSError):
                self.vouch(patient=False)
            self._closed.wait(RENEW_SECONDS)

    def _execute(self, sql: str, *parameters: Any, patient: bool = True) -> list[Row]:
        """One statement that may safely be repeated. It takes no turn, so no frozen node can hold it up."""

        def execute(connection: Connection) -> list[Row]:
            cursor = connection.execute(sql.encode(), parameters)
            return cursor.fetchall() if cursor.description else []

        return self._connections.run(self._schema, execute, patient=patient)
