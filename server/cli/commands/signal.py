"""`crewledger signal`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from crewledger.server.cli.commands.feedback import deliver
from crewledger.server.cli.display import Exit
from crewledger.server.cli.inputs import parse_json
from crewledger.server.cli.job_ids import job_argument
from crewledger.server.cli.options import server_address_options
from crewledger.server.cli.running import Runner, runner_options

if TYPE_CHECKING:
    from crewledger.flows import Client


@click.command()
@job_argument
@click.argument("name")
@click.argument("payload", metavar="[JSON]", default="null")
@click.option("--id", "--signal-id", "signal_id", help="Names the signal, so that it counts once if it is sent again.")
@runner_options
@server_address_options
def signal(runner: Runner, remote: Client | None, job_id: str, name: str, payload: str, signal_id: str | None) -> Exit:
    """Send a signal, which the job's `wait_for(NAME)` returns.

    A server on the same store goes on with the job. Without one, this command does, if it has the registry.

    \b
    crewledger signal order-7 paid '{"cents": 900}' --id evt_1
    """
    value = parse_json(payload, "the signal")
    return deliver(
        runner, remote, "signal", lambda client: client.signal(job_id, name, value, signal_id=signal_id, wait=False)
    )
