"""The two programs: `crewledger`, and `aip-crewai-sidecar`, which is `serve` with the gateway's defaults."""

from __future__ import annotations

import os
import pkgutil
import sys

import click

from crewledger.server.cli.display import Exit, harmless

#: The sections of the help. Each command has its place inside `commands`, and a summary, so that listing it imports
#: nothing. It may return its exit code.
_SECTIONS = {
    "Running jobs": {
        "start": ("run:start", "Run a crew or a Flow until it ends or waits."),
        "submit": ("following:submit", "Queue a job for a server, and return at once."),
        "wait": ("following:wait", "Wait until a job ends or waits for a person."),
        "resume": ("run:resume", "Go on with an interrupted or failed job."),
        "fork": ("run:fork", "Run a new job that keeps the work of another."),
        "signal": ("signal:signal", "Send a signal to a job."),
        "cancel": ("maintenance:cancel", "Stop a job for good."),
        "undo": ("run:undo", "Give up a failed job, and undo its effects."),
    },
    "Looking at jobs": {
        "list": ("jobs:list_jobs", "List jobs."),
        "inspect": ("jobs:inspect", "Show a job's state, timeline and effects."),
        "input": ("jobs:show_input", "Print a job's inputs."),
        "events": ("following:events", "Print a job's events as they come."),
        "receipts": ("maintenance:receipts", "List effects, or show one."),
        "audit": ("audit:audit", "Show who did what."),
    },
    "Deciding": {
        "feedback": ("feedback:feedback", "Answer a job's question."),
        "approvals": ("approvals:approvals", "List the effects that wait for approval."),
        "approve": ("approvals:approve", "Let an effect happen once."),
        "reject": ("approvals:reject", "Refuse an effect."),
        "resolve": ("jobs:resolve", "Say whether an uncertain effect happened."),
    },
    "Serving": {
        "serve": ("serve:serve", "Serve the HTTP API."),
        "worker": ("serve:worker", "Run a cluster's jobs, without serving HTTP."),
        "token": ("tokens:token", "Create, list and revoke named tokens."),
        "pause": ("pauses:pause", "Hold the queue of one crew or of all."),
        "unpause": ("pauses:unpause", "Lift a pause."),
        "schedules": ("schedules:schedules", "List the schedules."),
        "deliveries": ("webhooks:deliveries", "List the webhooks that have not arrived."),
        "resend": ("webhooks:resend", "Send webhooks again."),
    },
    "Looking after the store": {
        "erase": ("maintenance:erase", "Remove the content of a finished job."),
        "prune": ("maintenance:prune", "Take the content out of old finished jobs."),
        "backup": ("maintenance:backup", "Copy the state into a new folder."),
        "migrate": ("migrate:migrate", "Copy a state directory into PostgreSQL."),
    },
    "Checking and trying": {
        "doctor": ("doctor:doctor", "Check an installation."),
        "check": ("check:check", "List the open jobs that a deploy would stop."),
        "sweep": ("sweep:sweep", "Kill a job at every boundary, and check that it recovers."),
        "demo": ("demo:demo", "Watch a Flow survive SIGKILL."),
        "completion": ("completion:completion", "Print the shell's completion script."),
    },
}
COMMANDS = {name: place for section in _SECTIONS.values() for name, (place, _) in section.items()}
#: Flags that may also come before the command's name, with the number of values that each takes.
_SHARED_FLAGS = {
    **dict.fromkeys(("--json", "--demo", "--allow-http"), 0),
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

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, section in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary) for name, (_, summary) in section.items()])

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
