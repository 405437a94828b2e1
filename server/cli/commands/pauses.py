"""`crewledger pause` and `unpause`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from crewledger.server.cli.display import document, local_time, print_json, print_table, say
from crewledger.server.cli.options import Callback, client_options, json_option, uses_server
from crewledger.server.cli.registries import unused_registry_options

if TYPE_CHECKING:
    from crewledger.flows.api.job_api import JobApi


def _switch_options(command: Callback) -> Callback:
    command = client_options(unused_registry_options(json_option(command)))
    command = click.option("--all", "every", is_flag=True, help="Every crew, as when none is named.")(command)
    command = click.option("--crew", "--crew-id", "crew_option", help="The crew, as an option.")(command)
    return click.argument("crew_id", required=False)(command)


@click.command()
@_switch_options
def pause(**given: Any) -> None:
    """Hold the queue of one crew or of all. Jobs are still admitted, and those that are executing go on."""
    _switch(paused=True, **given)


@click.command()
@_switch_options
def unpause(**given: Any) -> None:
    """Lift one crew's own pause, or every pause."""
    _switch(paused=False, **given)


def _switch(
    client: JobApi, paused: bool, crew_id: str | None, crew_option: str | None, every: bool, as_json: bool
) -> None:
    named = {crew for crew in (crew_id, crew_option) if crew is not None}
    if len(named) + every > 1:
        raise click.UsageError("name one crew, or none for all")
    crew_id = next(iter(named), None)
    answer = {"pauses": list(map(document, (client.pause if paused else client.unpause)(crew_id)))}
    # A store knows no registry, and pausing a mistyped crew must not look as if it had stopped anything.
    if paused and crew_id and not uses_server() and not client.list(crew_id=crew_id, limit=1):
        say(f"No job of a crew {crew_id!r} is stored; check that the name is right.", err=True)
    if as_json:
        print_json(answer)
        return
    rows = (
        (row["crew_id"] or "all crews", row["paused_by"], local_time(row["since"]), local_time(row["until"]))
        for row in answer["pauses"]
    )
    print_table(("PAUSED", "BY", "SINCE", "UNTIL"), rows, empty="Nothing is paused.")
