"""`crewledger pause` and `unpause`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from crewledger.server.cli.display import local_time, print_json, print_table
from crewledger.server.cli.options import Callback, client_options, json_option
from crewledger.server.cli.registries import unused_registry_options

if TYPE_CHECKING:
    from crewledger.server.cli.client import Client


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
    client: Client, paused: bool, crew_id: str | None, crew_option: str | None, every: bool, as_json: bool
) -> None:
    named = {crew for crew in (crew_id, crew_option) if crew is not None}
    if len(named) + every > 1:
        raise click.UsageError("name one crew, or none for all")
    answer = client.set_paused(next(iter(named), None), paused=paused)
    if as_json:
        print_json(answer)
        return
    rows = (
        (row["crew_id"] or "all crews", row["paused_by"], local_time(row["since"]), local_time(row["until"]))
        for row in answer["pauses"]
    )
    print_table(("PAUSED", "BY", "SINCE", "UNTIL"), rows, empty="Nothing is paused.")
