"""`crewledger migrate`."""

from __future__ import annotations

from pathlib import Path

import click

from crewledger.server.settings import DEFAULT_STATE_DIR, BadSetting
from crewledger.server.settings.flags import setting_option
from crewledger.server.settings.startup import state_directory


@click.command()
@click.argument("source", required=False, type=click.Path(path_type=Path))
@setting_option("state_dir")
@setting_option("state_file")
@setting_option("database_url")
def migrate(source: Path | None, state_dir: Path | None, state_file: Path | None, database_url: str | None) -> None:
    """Copy a state directory, whole, into an empty PostgreSQL database. Stop its server first."""
    from crewledger.receipts.db.database import require_cluster_extra
    from crewledger.server.service import sole_server

    if not database_url:
        raise BadSetting("DATABASE_URL", "is required: it names the database to copy into")
    require_cluster_extra("psycopg")
    from crewledger.flows.store import to_postgres

    directory = source or state_directory(state_dir, state_file) or DEFAULT_STATE_DIR
    if not directory.is_dir():
        raise BadSetting("STATE_DIR", f"names no folder: {directory}")
    with sole_server(directory):
        counts = to_postgres.copy_to_postgres(directory, database_url)
    if counts is None:
        click.echo(f"{directory} is in this database already; nothing was copied")
        return
    for table, count in counts.items():
        click.echo(f"{count:>10}  {table}")
    click.echo(f"{directory} now belongs to the database: use it only with the database URL set")
