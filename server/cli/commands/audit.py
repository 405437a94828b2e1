"""`crewledger audit`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from crewledger.server.cli.display import document, local_time, print_json, print_table, say
from crewledger.server.cli.options import client_options, json_option, page_options
from crewledger.server.cli.registries import unused_registry_options

if TYPE_CHECKING:
    from crewledger.flows.api.job_api import JobApi


@click.command()
@click.argument("action_id", required=False)
@page_options(most=1000)
@client_options
@unused_registry_options
@json_option
def audit(client: JobApi, as_json: bool, **filters: Any) -> None:
    """Show who did what, newest first, to one job or to all."""
    page = document(client.audit(**filters))
    if as_json:
        print_json(page)
        return
    columns = ("actor", "action", "action_id", "crew_id", "subject")
    rows = ((local_time(entry["time"]), *map(entry.get, columns)) for entry in page["entries"])
    print_table(("TIME", "WHO", "DID", "JOB", "CREW", "SUBJECT"), rows, empty="No entries.")
    if page["next_cursor"]:
        say(f"There are more; add --cursor {page['next_cursor']}", err=True)
