"""`crewledger cancel`, `receipts`, `erase`, `backup` and `prune`. Only a cancel that undoes a job imports CrewAI."""

from __future__ import annotations

import json
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click
from click.core import ParameterSource

from crewledger.receipts.receipt import Status
from crewledger.server.cli import job_text
from crewledger.server.cli.bulk import Chosen, choosing_options, print_report
from crewledger.server.cli.display import (
    Document,
    Exit,
    brief,
    document,
    harmless,
    local_time,
    print_fields,
    print_json,
    print_table,
    say,
)
from crewledger.server.cli.filters import filter_options
from crewledger.server.cli.job_ids import job_argument
from crewledger.server.cli.options import (
    Word,
    client_options,
    json_option,
    listing_client_options,
    page_options,
    store_of_command,
    uses_server,
)
from crewledger.server.cli.registries import registry_options, unused_registry_options
from crewledger.server.settings.flags import setting_option

if TYPE_CHECKING:
    from crewledger.flows.api.job_api import JobApi

_CANCEL_SECONDS = 15


@click.command()
@choosing_options
@click.option("--reason", help="Kept with the job.")
@client_options
@registry_options
@json_option
def cancel(client: JobApi, chosen: Chosen, reason: str | None, registry: str | None, as_json: bool) -> Exit:
    """Stop a job, and wait until its work has stopped. With several ids or a filter, it does not wait."""
    if (job_id := chosen.only) is None:
        report = chosen.apply("cancel", partial(client.cancel_many, reason=reason))
        return print_report(report, "cancelled", as_json=as_json)
    stopped = client.cancel(job_id, reason, timeout=_CANCEL_SECONDS)
    if stopped.phase == "compensating" and registry and not uses_server():
        from crewledger.server.cli.running import Runner

        stopped = Runner(store_of_command(), registry, None, False, as_json).finish_undoing(stopped)
    job = document(stopped)
    if as_json:
        print_json(job)
    else:
        job_text.print_job(job)
        job_text.print_next_steps(job)
    return Exit.DONE


@click.command()
@click.argument("receipt_id", required=False)
@click.option("--status", type=Word(get_args(Status)), help="Only receipts with this status.")
@filter_options
@click.option("--job", "--action-id", "action_id", help="Only those of the job with this action id.")
@page_options(most=100_000)
@listing_client_options
@unused_registry_options
@json_option
def receipts(client: JobApi | None, receipt_id: str | None, as_json: bool, **filters: Any) -> None:
    """List effects, newest first, or show one. RECEIPT_ID may also be its operation id."""
    if receipt_id is None:
        page = document(client.receipts(**filters)) if client else {"receipts": [], "next_cursor": None}
        (print_json if as_json else _print_receipts)(page)
    elif client:
        (print_json if as_json else _print_receipt)(document(client.receipt(receipt_id)))
    else:
        raise click.UsageError(f"the id {receipt_id!r} is unknown: no job is stored; name the state with --state-dir")


@click.command()
@job_argument
@click.option("--yes", "-y", "--force", is_flag=True, help="Do not ask first. Only a terminal is ever asked.")
@client_options
@unused_registry_options
@json_option
def erase(client: JobApi, job_id: str, yes: bool, as_json: bool) -> None:
    """Remove the content of a finished job, and of its forks, for good. Ids and hashes stay."""
    if not yes and sys.stdin.isatty():
        click.confirm(f"Erase the content of {harmless(job_id)} and of its forks for good?", abort=True, err=True)
    erased = document(client.erase(job_id))
    if as_json:
        print_json(erased)
        return
    say(f"Erased {', '.join([erased['action_id'], *erased['forks']])}. Backups made before now still hold the content.")
    if erased["forked_from"]:
        say(f"It was made from {erased['forked_from']}, which has the same input and was not touched.")


@click.command()
@click.argument("destination", type=click.Path(path_type=Path), required=False)
@click.option("--output", "-o", "--to", type=click.Path(path_type=Path), help="The destination, as an option.")
@client_options
@unused_registry_options
@json_option
def backup(client: JobApi, destination: Path | None, output: Path | None, as_json: bool) -> None:
    """Copy the state into a new folder, while the server runs. To restore, use the copy as the state directory."""
    if not (folder := destination or output) or (destination and output):
        raise click.UsageError("name one new folder to back up into")
    made = document(client.back_up(folder)) | {"path": str(folder.absolute())}
    if as_json:
        print_json(made)
    else:
        print_fields({"Backup": made["path"], "Jobs": made["jobs"], "Held for review": len(made["unfinished"])})


@click.command()
@setting_option("retention_days")
@client_options
@unused_registry_options
@json_option
def prune(client: JobApi, retention_days: float, as_json: bool) -> None:
    """Take the content out of old finished jobs. A server does this by itself."""
    # This shell's default must not cut short what a server is set to keep.
    typed = click.get_current_context().get_parameter_source("retention_days") is ParameterSource.COMMANDLINE
    answer = document(client.prune(retention_days if typed or not uses_server() else None))
    if as_json:
        print_json(answer)
    else:
        print_fields({"Jobs pruned": answer["pruned"]})


def _print_receipts(page: Document) -> None:
    rows = (
        (r["receipt_id"], r["name"], r["status"], r["action_id"], local_time(r["updated_at"]), brief(r["payload"]))
        for r in page["receipts"]
    )
    print_table(("RECEIPT", "EFFECT", "STATUS", "JOB", "WHEN", "PAYLOAD"), rows, empty="No receipts.")
    if page["next_cursor"]:
        say(f"There are more; add --cursor {page['next_cursor']}", err=True)


def _print_receipt(receipt: Document) -> None:
    print_fields(
        {
            "Receipt": receipt["receipt_id"],
            "Effect": receipt["name"],
            "Status": receipt["status"],
            "When": local_time(receipt["updated_at"]),
            "Job": receipt["action_id"],
            "Operation": receipt["operation_id"],
            **{name.title(): json.dumps(receipt[name], ensure_ascii=False) for name in ("payload", "result")},
            "Error": receipt["error"],
            "Note": receipt["note"],
        }
    )
