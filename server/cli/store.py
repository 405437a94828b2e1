"""The store that a command works on."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from crewledger.flows.service.jobs import Jobs


@dataclass(frozen=True)
class Store:
    """Where jobs are kept. What it opens is closed when the command ends."""

    directory: Path
    database_url: str | None = field(default=None, repr=False)

    def exists(self) -> bool:
        from crewledger.flows.store.directory import LEDGER_FILE, MEMBER_FILE, STATE_FILE

        names = (STATE_FILE, LEDGER_FILE, MEMBER_FILE)
        return bool(self.database_url) or any((self.directory / name).exists() for name in names)

    def open(self, *, create: bool = False, wanted: str | None = None) -> Jobs:
        """Without `create`, a missing store is an error, which names the id that was `wanted`."""
        from crewledger.flows.model.errors import UnknownId
        from crewledger.flows.service.jobs import Jobs

        if not create and not self.exists():
            unknown = "" if wanted is None else f"the id {wanted.strip()[:300]!r} is unknown: "
            raise UnknownId(f"{unknown}no job is stored in {self.directory}; name the state directory with --state-dir")
        # With PostgreSQL, only a command that may run jobs needs a folder, for its locks.
        locks = self.directory if create else None
        jobs = Jobs.connect(self.database_url, locks) if self.database_url else Jobs.open(self.directory)
        click.get_current_context().call_on_close(jobs.close)
        return jobs
