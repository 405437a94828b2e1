"""`crewledger deliveries` and `resend`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from crewledger.server.cli.display import document, local_time, print_json, print_table, say
from crewledger.server.cli.options import client_options, json_option, page_options
from crewledger.server.cli.registries import unused_registry_options

if TYPE_CHECKING:
    from crewledger.flows.api.job_api import JobApi


@click.command()
@click.argument("job_id", metavar="[JOB]", required=False)
@click.option("--status", type=click.Choice(["pending", "failed"]), help="Only those still tried, or those given up.")
@page_options(most=1000)
@client_options
@unused_registry_options
@json_option
def deliveries(client: JobApi, as_json: bool, **filters: Any) -> None:
    """List the webhooks that have not arrived, newest first, of one job or of all."""
    page = document(client.deliveries(**filters))
    if as_json:
        print_json(page)
        return
    columns = ("delivery_id", "action_id", "type", "receiver", "status", "attempts", "error")
    rows = ((*map(each.get, columns), local_time(each["next_attempt_at"])) for each in page["deliveries"])
    headings = ("DELIVERY", "JOB", "TYPE", "TO", "STATUS", "ATTEMPTS", "ERROR", "NEXT")
    print_table(headings, rows, empty="No such webhook is undelivered.")
    if page["next_cursor"]:
        say(f"There are more; add --cursor {page['next_cursor']}", err=True)


@click.command()
@click.argument("delivery_id", required=False)
@click.option("--job", "job_id", help="Every failed webhook of this job.")
@click.option("--all", "every", is_flag=True, help="Every failed webhook.")
@client_options
@unused_registry_options
@json_option
def resend(client: JobApi, delivery_id: str | None, job_id: str | None, every: bool, as_json: bool) -> None:
    """Have the server send a webhook now, or the failed ones again."""
    if (delivery_id is not None) + (job_id is not None) + every != 1:
        raise click.UsageError("give one of a delivery's id, --job and --all")
    count = client.resend(delivery_id, job_id=job_id)
    if as_json:
        print_json({"resent": count})
    else:
        say(f"Queued for the server to send: {count}")
