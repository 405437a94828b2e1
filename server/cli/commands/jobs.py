"""`crewledger inspect`, `input`, `list` and `resolve`. None of them runs a job, or imports CrewAI."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from crewledger.flows.model.phases import OWNED
from crewledger.server.cli import job_text
from crewledger.server.cli.display import Document, document, local_time, print_fields, print_json, print_table, say
from crewledger.server.cli.filters import job_filter_options
from crewledger.server.cli.inputs import parse_json
from crewledger.server.cli.job_ids import job_argument
from crewledger.server.cli.options import (
    Word,
    client_options,
    json_option,
    listing_client_options,
    page_options,
    uses_server,
)
from crewledger.server.cli.registries import unused_registry_options

if TYPE_CHECKING:
    from crewledger.flows.api.job_api import JobApi


_OUTCOME = Word(["applied", "not_applied"])


@click.command()
@job_argument
@client_options
@unused_registry_options
@json_option
def inspect(client: JobApi, job_id: str, as_json: bool) -> None:
    """Show a job's state, timeline and effects. JOB_ID is its action id or state id."""
    job = document(client.inspect(job_id))
    if as_json:
        print_json(job)
        return
    job_text.print_job(job)
    job_text.print_state(job)
    job_text.print_timeline(job)
    job_text.print_effects(job)
    job_text.print_failure(job, traceback=True)
    job_text.print_output(job)
    job_text.print_next_steps(job)


@click.command("input")
@job_argument
@client_options
@unused_registry_options
@json_option
def show_input(client: JobApi, job_id: str, as_json: bool) -> None:
    """Print the inputs that a job was started with, as JSON."""
    print_json(client.input(job_id))


@click.command("list")
@job_filter_options
@page_options(most=100_000)
@listing_client_options
@unused_registry_options
@json_option
def list_jobs(client: JobApi | None, as_json: bool, **filters: Any) -> None:
    """List jobs, newest first."""
    page = document(client.list_page(**filters)) if client else {"jobs": [], "next_cursor": None}
    if as_json:
        print_json(page)
        return
    print_table(
        ("JOB", "CREW", "STATUS", "PHASE", "CREATED", "STATE ID"),
        (
            (
                job["action_id"],
                job["crew_id"],
                "interrupted" if client and _interrupted(client, job) else job["status"],
                job["phase"],
                local_time(job["created_at"]),
                job["state_id"],
            )
            for job in page["jobs"]
        ),
        empty="No jobs.",
    )
    if page["next_cursor"]:
        say(f"There are more; add --cursor {page['next_cursor']}", err=True)


@click.command()
@click.argument("receipt_id")
@click.argument("word", metavar="[applied|not_applied]", type=_OUTCOME, required=False)
@click.option("--outcome", type=_OUTCOME, help="The outcome, as an option.")
@click.option("--applied", is_flag=True, help="The effect happened.")
@click.option("--not-applied", is_flag=True, help="It did not, so a resume may perform it.")
@click.option("--result", help="What the effect would have returned, as text.")
@click.option("--result-json", help="The same as JSON, for a number, a list or an object.")
@click.option("--correct", is_flag=True, help="Replace an earlier resolution.")
@click.option("--check/--no-check", default=True, help="Check the result against the effect's return annotation.")
@click.option("--note", help="How you know.")
@client_options
@unused_registry_options
@json_option
def resolve(
    client: JobApi,
    receipt_id: str,
    result: str | None,
    result_json: str | None,
    note: str | None,
    correct: bool,
    check: bool,
    as_json: bool,
    **said: str | bool | None,
) -> None:
    """Say whether an uncertain effect happened. RECEIPT_ID may also be its operation id."""
    outcomes = {name if value is True else value for name, value in said.items() if value}
    if len(outcomes) != 1:
        raise click.UsageError("give one outcome: applied or not_applied")
    applied = outcomes == {"applied"}
    if result is not None and result_json is not None:
        raise click.UsageError("give --result or --result-json, and not both")
    if (result, result_json) != (None, None) and not applied:
        raise click.UsageError("an effect that was not applied has no --result")
    text = ... if result is None else result
    value = text if result_json is None else parse_json(result_json, "--result-json")
    receipt = document(
        client.resolve(receipt_id, "applied" if applied else "not_applied", value, note, correct=correct, check=check)
    )
    if as_json:
        print_json(receipt)
    else:
        print_fields({"Receipt": receipt["receipt_id"], "Effect": receipt["name"], "Status": receipt["status"]})


def _interrupted(client: JobApi, job: Document) -> bool:
    """A job whose process died is stored as running. A server takes such jobs over by itself."""
    return job["phase"] in OWNED and not uses_server() and client.inspect(job["action_id"]).interrupted
