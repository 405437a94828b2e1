"""Brings a database to the newest format, from nothing or from any older one.

A store's migrations are the files `NNN_name.sql` and `NNN_name.py` of one package. Those with the number N lead to
format N: first the SQL, then each module's `migrate(transaction)`. All that a database lacks runs in one transaction
with the change of its version. So a kill leaves the old format whole, and of several processes one does the work.
"""

from __future__ import annotations

import importlib
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from crewledger.receipts.db.database import Database, SchemaChange, Transaction
from crewledger.receipts.support.errors import IncompatibleStore

#: SQL statements, or a function that changes rows.
Step = str | Callable[[Transaction], None]

#: Longer than it takes for the owners of a killed process to lapse, on either database.
WAIT_FOR_OLDER_PROCESSES = 10.0
_SET_META = "INSERT INTO meta (name, value) VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"


class _StillInUse(IncompatibleStore):
    """A process of an older release is at work in the database."""


@dataclass(frozen=True)
class Schema:
    #: What the database holds, as its `meta` table says.
    kind: str
    #: The steps that lead to each format, counted from 1.
    migrations: Mapping[int, Sequence[Step]]

    @property
    def version(self) -> int:
        return max(self.migrations)

    def version_of(self, database: Database, meta: dict[str, str]) -> int:
        """The format that `meta` describes, or 0 for an empty database. Refuses one that this release cannot read."""
        if not meta:
            return 0
        if meta.get("kind") != self.kind:
            raise IncompatibleStore(f"{database.name} is not crewledger's {self.kind} database")
        if (found := meta.get("format_version", "")) not in map(str, self.migrations):
            raise IncompatibleStore(
                f"{database.name} has format version {found or 'none'}, and this crewledger reads versions up to "
                f"{self.version}; use the release that wrote it, or a newer one"
            )
        return int(found)

    def open(self, database: Database, store_id: str) -> dict[str, str]:
        """Create or migrate the schema as needed, and return its `meta` table. Only a new one takes `store_id`."""
        give_up = time.monotonic() + WAIT_FOR_OLDER_PROCESSES
        while self.version_of(database, meta := database.meta()) < self.version:
            try:
                database.change_schema(lambda change: self._migrate(database, change, store_id))
            except _StillInUse:
                if time.monotonic() > give_up:
                    raise
                time.sleep(0.1)
        return meta

    def _migrate(self, database: Database, change: SchemaChange, store_id: str) -> None:
        # Read again under the lock, since another process may just have done the work.
        rows = [] if change.was_empty else change.execute("SELECT name, value FROM meta").fetchall()
        current = self.version_of(database, {row["name"]: row["value"] for row in rows})
        if current == self.version:
            return
        if current and database.owners.any_alive():
            raise _StillInUse(
                f"{database.name} must be migrated from format version {current} to {self.version}, and an older "
                "crewledger is still using it; stop every process of that release, then start this one again"
            )
        for version in range(current + 1, self.version + 1):
            for step in self.migrations[version]:
                if isinstance(step, str):
                    change.run_script(step)
                else:
                    step(change)
        identity = {} if current else {"kind": self.kind, "store_id": store_id}
        change.executemany(_SET_META, {**identity, "format_version": str(self.version)}.items())


@cache
def load_schema(kind: str, package: str) -> Schema:
    migrations: dict[int, list[Step]] = {}
    for file in sorted(files(package).iterdir(), key=lambda file: (file.name.endswith(".py"), file.name)):
        if named := re.fullmatch(r"((\d+)_\w+)\.(sql|py)", file.name):
            stem, number, language = named.groups()
            step = (
                file.read_text("utf-8") if language == "sql" else importlib.import_module(f"{package}.{stem}").migrate
            )
            migrations.setdefault(int(number), []).append(step)
    return Schema(kind, migrations)
