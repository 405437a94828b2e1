"""The two programs: `crewledger`, and `aip-crewai-sidecar`, which is `serve` with the gateway's defaults."""

from __future__ import annotations

import os
import pkgutil
import sys

import click

from crewledger.server.cli.display import Exit, harmless

#: Where each command is, inside `commands`. Only the one that runs is imported. It may return its exit code.
COMMANDS = {
    "start": "run:start",
    "submit": "following:submit",
    "wait": "following:wait",
    "events": "following:events",
    "resume": "run:resume",
    "fork": "run:fork",
    "undo": "run:undo",
    "feedback": "feedback:feedback",
    "signal": "signal:signal",
    "inspect": "jobs:inspect",
    "input": "jobs:show_input",
    "list": "jobs:list_jobs",
    "resolve": "jobs:resolve",
    "approvals": "approvals:approvals",
    "approve": "approvals:approve",
    "reject": "approvals:reject",
    "pause": "pauses:pause",
    "unpause": "pauses:unpause",
    "schedules": "schedules:schedules",
    "audit": "audit:audit",
    "deliveries": "webhooks:deliveries",
    "resend": "webhooks:resend",
    "token": "tokens:token",
    "cancel": "maintenance:cancel",
    "receipts": "maintenance:receipts",
    "erase": "maintenance:erase",
    "prune": "maintenance:prune",
    "backup": "maintenance:backup",
    "doctor": "doctor:doctor",
    "check": "check:check",
    "sweep": "sweep:sweep",
    "demo": "demo:demo",
    "serve": "serve:serve",
    "worker": "serve:worker",
    "migrate": "migrate:migrate",
    "completion": "completion:completion",
}
#: Flags that may also come before the command's name, with the number of values that each takes.
_SHARED_FLAGS = {
    **dict.fromkeys(("--json", "--demo"), 0),
    **dict.fromkeys(("--registry", "--state-dir", "--state-file", "--database-url"), 1),
    **dict.fromkeys(("--url", "--token", "--token-file"), 1),
}
#: The commands that never ask a server, and what to do in place of that.
_NO_SERVER = {
    "start": "it runs the job itself; give a server one with `submit`, or write --input url=URL for an input",
    "token": "no token may make or revoke another; give the server's --state-dir or --database-url",
}


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        name = 0
        while name < len(args) and (flag := args[name].partition("=")[0]) in _SHARED_FLAGS:
            name += 1 if "=" in args[name] else 1 + _SHARED_FLAGS[flag]
        end = args.index("--", name) if "--" in args[name:] else len(args)
        _refuse_server(args[:name], *args[name:end])
        return super().parse_args(ctx, [*args[name:end], *args[:name], *args[end:]])

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(COMMANDS[cmd_name]) if cmd_name in COMMANDS else None


def _refuse_server(before: list[str], command: str = "", *after: str) -> None:
    """Refuse --url for a command that asks no server. After `start`, a --url with no token is one of the inputs."""
    early, late = ({word.partition("=")[0] for word in words} for words in (before, after))
    as_input = command == "start" and "--url" not in early and not {"--token", "--token-file"} & (early | late)
    if command in _NO_SERVER and "--url" in early | late and not as_input:
        raise click.UsageError(f"{command} takes no --url: {_NO_SERVER[command]}")


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="crewledger")
def crewledger() -> None:
    """Durable execution for CrewAI.

    Exit codes: 0 done, 1 the job failed, 2 refused, 3 injected crash.
    """


def main() -> None:
    _run(crewledger)


def sidecar() -> None:
    _run(_load("serve:sidecar"))


def _load(reference: str) -> click.Command:
    command: click.Command = pkgutil.resolve_name(f"crewledger.server.cli.commands.{reference}")
    return command


def _run(command: click.Command) -> None:
    """A refusal is one line on standard error, and exit code 2."""
    # A registry is imported from the working directory, as `python -m` would.
    sys.path.append(os.getcwd())
    try:
        sys.exit(command.main(standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except click.ClickException as error:
        click.echo(f"crewledger: {harmless(error.format_message(), lines=True)}", err=True)
    except click.Abort:
        sys.exit(Exit.INTERRUPTED)
    except Exception as error:
        from crewledger.flows.model.errors import Refusal
        from crewledger.receipts import StoreError, UnknownReceipt, UnstorableValue
        from crewledger.receipts.receipt import ReceiptError
        from crewledger.receipts.support.errors import ApprovalError

        if not isinstance(
            error, Refusal | ApprovalError | ReceiptError | StoreError | UnknownReceipt | UnstorableValue
        ):
            raise
        click.echo(f"crewledger: {harmless(error, lines=True)}", err=True)
    sys.exit(Exit.REFUSED)
