"""The two programs: `crewledger`, and `aip-crewai-sidecar`, which is `serve` with the gateway's defaults."""

from __future__ import annotations

import os
import sys

import click

from crewledger.server.commands import migrate, serve

REFUSED = 2


@click.group()
@click.version_option(package_name="crewledger")
def crewledger() -> None:
    """Durable execution for CrewAI."""


crewledger.add_command(serve.serve)
crewledger.add_command(serve.worker)
crewledger.add_command(migrate.migrate)


def main() -> None:
    _run(crewledger)


def sidecar() -> None:
    _run(serve.sidecar)


def _run(command: click.Command) -> None:
    """A refusal is one line on standard error, and exit code 2."""
    # A registry is imported from the working directory, as `python -m` would.
    sys.path.append(os.getcwd())
    try:
        sys.exit(command.main(standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except click.ClickException as error:
        click.echo(f"crewledger: {error.format_message()}", err=True)
    except click.Abort:
        sys.exit(130)
    except Exception as error:
        from crewledger.flows.errors import Refusal
        from crewledger.receipts import StoreError, UnknownReceipt, UnstorableValue
        from crewledger.receipts.errors import ReceiptError

        if not isinstance(error, Refusal | ReceiptError | StoreError | UnknownReceipt | UnstorableValue):
            raise
        click.echo(f"crewledger: {error}", err=True)
    sys.exit(REFUSED)
