"""`crewledger completion`."""

from __future__ import annotations

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, flags and job ids.

    \b
    eval "$(crewledger completion bash)"     # in ~/.bashrc; likewise for zsh
    crewledger completion fish | source
    """
    click.echo(_SHELLS[shell](context.find_root().command, {}, "crewledger", "_CREWLEDGER_COMPLETE").source())
