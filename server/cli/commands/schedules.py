"""`crewledger schedules`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from crewledger.server.cli.display import document, local_time, print_json, print_table
from crewledger.server.cli.options import client_options, json_option
from crewledger.server.cli.registries import unused_registry_options

if TYPE_CHECKING:
    from crewledger.flows.api.job_api import JobApi


@click.command()
@client_options
@unused_registry_options
@json_option
def schedules(client: JobApi, as_json: bool) -> None:
    """List the schedules, each with its last and next run."""
    listed = list(map(document, client.schedules()))
    if as_json:
        print_json({"schedules": listed})
        return
    rows = (
        (
            *(row["crew_id"], row["name"], row["cron"], row["timezone"], local_time(row["next_run_at"])),
            *map((row["last_run"] or {}).get, ("action_id", "status")),
        )
        for row in listed
    )
    empty = "No schedules. A registry's are stored when a server or a Runtime starts with it."
    print_table(("CREW", "NAME", "CRON", "TIME ZONE", "NEXT RUN", "LAST RUN", "STATUS"), rows, empty=empty)
