"""Whether the owner of a job or of a pending receipt is still alive, on any node.

An owner is a locked file on its own node, and a row that the node renews for as long as the lock is held. Only that
node can see the lock go, so only it can declare the owner dead, which it does by deleting the row. An owner whose row
has gone stale is neither alive nor dead: its node may be off, or frozen, or cut off and still paying someone.
"""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from crewledger.receipts.db.database import Row
from crewledger.receipts.db.owners import Owner
from crewledger.receipts.db.postgres.connections import Connection, Connections
from crewledger.receipts.db.postgres.node_identity import NodeIdentity
from crewledger.receipts.support.errors import StoreError

OWNERS_TABLE = """
CREATE TABLE owners (
    token TEXT PRIMARY KEY, node TEXT NOT NULL, host TEXT NOT NULL, boot TEXT NOT NULL,
    renewed_at TIMESTAMPTZ NOT NULL DEFAULT now()
);
CREATE INDEX owners_of_node ON owners (node);
"""
RENEW_SECONDS = 1.0
#: An owner whose lease has not been renewed in this time is presumed gone.
LEASE_SECONDS = 7.0
#: A renewal this late shows a stall, and the other nodes get as long again to catch up after it.
_STALL_SECONDS = 3.0
# A cloned disk has the same folder, so the host name (which a reboot keeps) or the boot id (which a new container
# keeps) must match too.
_OURS = "(node = %s AND (host = %s OR boot = %s))"


class NodeOwners:
    def __init__(
        self, connections: Connections, schema: str, folder: Path | None, *, renew_leases: bool = True
    ) -> None:
        """Without a `folder`, the process is a node of its own. `renew_leases` is false if another does so."""
        self._connections, self._schema, self._given = connections, schema, folder
        self._renews = renew_leases
        self._renewer: threading.Thread | None = None
        self._starting = threading.RLock()
        self._closed = threading.Event()
        self._registered: set[str] = set()
        self._made: NodeIdentity | None = None
        self._last_round, self._last_stall = time.monotonic(), float("-inf")

    def take(self) -> Owner:
        with self._starting:
            node = self._node
            if self._renews:
                self.keep_renewing()
        owner = node.locks.take()
        if owner.token not in self._registered:
            sql = "INSERT INTO owners (token, node, host, boot) VALUES (%s, %s, %s, %s) ON CONFLICT DO NOTHING"
            self._execute(sql, owner.token, *node.identity)
            self._registered.add(owner.token)
        return owner

    def give_back(self, owner: Owner) -> None:
        self._node.locks.give_back(owner)

    def alive(self, token: str | None) -> bool:
        return self._is_alive(token) is True

    def dead(self, token: str | None) -> bool:
        return self._is_alive(token) is False

    def any_alive(self) -> bool:
        rows = self._execute("SELECT token FROM owners WHERE now() - renewed_at < %s", timedelta(seconds=LEASE_SECONDS))
        return any(self.alive(row["token"]) for row in rows)

    def keep_renewing(self) -> None:
        if not (self._renewer and self._renewer.is_alive()):
            self._last_round = time.monotonic()
            self._renewer = threading.Thread(target=self._renew_until_closed, name="crewledger-owners", daemon=True)
            self._renewer.start()

    def renew_leases(self, *, patient: bool = True) -> None:
        """Renew this node's living owners, and declare the others dead."""
        rows = self._execute(f"SELECT token FROM owners WHERE {_OURS}", *self._node.identity, patient=patient)
        if tokens := [row["token"] for row in rows]:
            living = [token for token in tokens if self._node.locks.alive(token)]
            self._execute(
                "WITH dead AS (DELETE FROM owners WHERE token = ANY(%s)) "
                "UPDATE owners SET renewed_at = clock_timestamp() WHERE token = ANY(%s)",
                list(set(tokens) - set(living)),
                living,
                patient=patient,
            )

    def close(self) -> None:
        if not self._closed.is_set() and self._made:
            self._closed.set()
            self._made.locks.close()
            if self._renewer:
                with suppress(StoreError):
                    self.renew_leases(patient=False)

    @property
    def _node(self) -> NodeIdentity:
        # A temporary folder goes with the process that made it, so a forked child makes its own.
        if (made := self._made) and (self._given or made.pid == os.getpid()):
            return made
        with self._starting:
            if self._made is made:
                self._made = NodeIdentity(self._given)
        return self._node

    def _is_alive(self, token: str | None) -> bool | None:
        """None when nobody can tell."""
        rows = token and self._execute(
            f"SELECT {_OURS} AS ours, now() - GREATEST(renewed_at, pg_postmaster_start_time()) < %s AS fresh "
            "FROM owners WHERE token = %s",
            *(self._node.identity if self._given or self._made else ("", "", "")),
            timedelta(seconds=LEASE_SECONDS),
            token,
        )
        if not rows:
            return False
        if rows[0]["ours"]:
            if self._node.locks.alive(token):
                return True
            # Delete the row now, since another node may get the job before the next renewal.
            self._execute("DELETE FROM owners WHERE token = %s", token)
            return False
        return rows[0]["fresh"] or self._was_held_up() or None

    def _was_held_up(self) -> bool:
        """Whether this node has lately lost the database. Others may have too, so their stale leases prove nothing."""
        now = time.monotonic()
        stalled = bool(self._renewer and self._renewer.is_alive()) and now - self._last_round > _STALL_SECONDS
        recovering = now - self._last_stall < _STALL_SECONDS
        return stalled or recovering or now - self._connections.last_failure < LEASE_SECONDS

    def _renew_until_closed(self) -> None:
        while not self._closed.is_set():
            with suppress(StoreError, OSError):
                self.renew_leases(patient=False)
            if (now := time.monotonic()) - self._last_round > _STALL_SECONDS:
                self._last_stall = now
            self._last_round = now
            self._closed.wait(RENEW_SECONDS)

    def _execute(self, sql: str, *parameters: Any, patient: bool = True) -> list[Row]:
        """One statement that may safely be repeated. It takes no lock, so no frozen node can hold it up."""

        def execute(connection: Connection) -> list[Row]:
            cursor = connection.execute(sql.encode(), parameters)
            return cursor.fetchall() if cursor.description else []

        return self._connections.run(self._schema, execute, patient=patient)
