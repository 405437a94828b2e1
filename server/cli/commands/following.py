"""`crewledger submit`, `wait` and `events`. None of them runs a job, or imports CrewAI."""

from __future__ import annotations

import json
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from crewledger.server.cli import job_text
from crewledger.server.cli.display import Exit, brief, document, exit_for, harmless, local_time, print_json, say
from crewledger.server.cli.inputs import FREE_FLAGS, input_options
from crewledger.server.cli.job_ids import job_argument
from crewledger.server.cli.options import client_options, json_option, uses_server
from crewledger.server.cli.registries import unused_registry_options
from crewledger.server.cli.start_flags import start_options

if TYPE_CHECKING:
    from crewledger.flows import Job
    from crewledger.flows.api.job_api import JobApi

_client_that_may_make_a_store = partial(client_options, without_store="create")


@click.command(context_settings=FREE_FLAGS)
@input_options
@start_options(short_names=True)
@click.option("--wait", "waits", is_flag=True, help="Then wait until it ends or waits for a person.")
@_client_that_may_make_a_store
@unused_registry_options
@json_option
def submit(
    client: JobApi, crew_id: str | None, inputs: dict[str, Any], waits: bool, as_json: bool, **options: Any
) -> Exit:
    """Queue a job for a server, and return at once.

    \b
    crewledger submit support --order A-1 --action-id ticket-1 --url http://127.0.0.1:8090
    """
    if crew_id is None:
        raise click.UsageError("name the crew or Flow to submit a job to")
    job = client.submit(crew_id, inputs, **options)
    if job.phase == "queued" and not uses_server():
        say(f"Job {job.action_id} runs once a server on this store has the crew {crew_id!r}.", err=True)
    return _report(client, client.wait(job.action_id) if waits else job, as_json)


@click.command()
@job_argument
@click.option("--timeout", type=click.FloatRange(min=0), help="Give up after this many seconds, and exit 5.")
@client_options
@unused_registry_options
@json_option
def wait(client: JobApi, job_id: str, timeout: float | None, as_json: bool) -> Exit:
    """Wait until a job ends or waits for a person, and show it."""
    try:
        return _report(client, client.wait(job_id, timeout), as_json)
    except TimeoutError as error:
        say(f"crewledger: {error}", err=True)
        return Exit.STILL_RUNNING


@click.command()
@job_argument
@click.option("--cursor", type=click.IntRange(min=0), default=0, help="The number of the first event to show.")
@client_options
@unused_registry_options
@click.option("--json", "as_json", is_flag=True, help="Print each event as a line of JSON.")
def events(client: JobApi, job_id: str, cursor: int, as_json: bool) -> None:
    """Print a job's events as they come, until it ends."""
    for event in map(document, client.events(job_id, cursor=cursor)):
        line = f"{event['sequence']:>4}  {local_time(event['time'])}  {event['event']}  {brief(event['data'], 100)}"
        click.echo(json.dumps(event) if as_json else harmless(line))


def _report(client: JobApi, job: Job, as_json: bool) -> Exit:
    from crewledger.flows.api.following import waiting_for_people

    shown = document(job)
    if as_json:
        print_json(shown)
    else:
        job_text.print_job(shown)
        job_text.print_output(shown)
        for each in waiting_for_people(client, job) or [job]:
            job_text.print_next_steps(document(each))
    return exit_for(job.status)
