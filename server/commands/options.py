"""The options that commands share. Each decorator hands its command one argument in place of several flags."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from crewledger.server.settings import (
    DEFAULT_STATE_DIR,
    database_url_option,
    state_dir_option,
    state_directory,
    state_file_option,
)

if TYPE_CHECKING:
    from crewledger.flows.jobs import Jobs

Callback = Callable[..., Any]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else, on standard output.")


@dataclass(frozen=True)
class Store:
    """Where jobs are kept. What it opens is closed when the command ends."""

    directory: Path
    database_url: str | None = field(default=None, repr=False)

    def exists(self) -> bool:
        from crewledger.flows.store.directory import LEDGER_FILE, STATE_FILE

        return bool(self.database_url) or any((self.directory / name).exists() for name in (STATE_FILE, LEDGER_FILE))

    def open(self, *, create: bool = False) -> Jobs:
        from crewledger.flows.errors import UnknownId
        from crewledger.flows.jobs import Jobs

        if not create and not self.exists():
            raise UnknownId(f"no job is stored in {self.directory}; name the state directory with --state-dir")
        jobs = Jobs.connect(self.database_url, self.directory) if self.database_url else Jobs.open(self.directory)
        click.get_current_context().call_on_close(jobs.close)
        return jobs


def store_options(command: Callback) -> Callback:
    """Gives the command `store`, for work that needs the databases themselves."""

    @state_dir_option
    @state_file_option
    @database_url_option
    @functools.wraps(command)
    def with_store(*, state_dir: Path | None, state_file: Path | None, database_url: str | None, **others: Any) -> Any:
        directory = state_directory(state_dir, state_file) or DEFAULT_STATE_DIR
        return command(store=Store(directory.absolute(), database_url), **others)

    return with_store


def desk_options(command: Callback) -> Callback:
    """Gives the command `desk`, for work that a server could do as well."""

    @store_options
    @functools.wraps(command)
    def with_desk(*, store: Store, **others: Any) -> Any:
        from crewledger.server.commands.desk import LocalDesk

        return command(desk=LocalDesk(store), **others)

    return with_desk
