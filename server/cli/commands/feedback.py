"""`crewledger feedback`."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from crewledger.flows.model.errors import Conflict, UnknownId
from crewledger.server.cli import job_text
from crewledger.server.cli.display import Document, Exit, document, print_json, say
from crewledger.server.cli.job_ids import job_argument
from crewledger.server.cli.options import local_client, server_address_options
from crewledger.server.cli.running import Runner, runner_options
from crewledger.server.cli.store import Store

if TYPE_CHECKING:
    from crewledger.flows import Client, Job
    from crewledger.flows.api.job_api import JobApi


@click.command()
@job_argument
@click.argument("words", metavar="[REQUEST_ID] [TEXT]", nargs=-1)
@click.option("--request-id", help="Which question this answers. Needed only when the job has several.")
@click.option("--feedback", "--text", "--message", "-m", "text", help="The feedback, as an option.")
@click.option("--option", help="Pick this one of the question's routes. TEXT is then a comment, and may be left out.")
@click.option("--accept", is_flag=True, help="Send empty feedback, which accepts a task's answer.")
@runner_options
@server_address_options
def feedback(
    runner: Runner,
    remote: Client | None,
    job_id: str,
    words: tuple[str, ...],
    request_id: str | None,
    text: str | None,
    option: str | None,
    accept: bool,
) -> Exit:
    """Answer a job that waits for feedback.

    A server on the same store goes on with the job. Without one, this command does, if it has the registry.

    \b
    crewledger feedback post-1 "Shorter, and name the source."
    crewledger feedback post-1 --accept
    crewledger feedback post-1 --option publish "Fix the title first."
    """
    said = [*words, *([] if text is None else [text]), *([""] if accept else [])]
    if request_id is None and len(said) == 2 and said[0].strip().startswith("fb_"):
        request_id = said.pop(0)
    if option is not None and not said:
        said = [""]
    # A request id alone must not be taken for the answer.
    if len(said) != 1 or re.fullmatch(r"(fb|appr)_[0-9a-f]{32}", said[0].strip()):
        raise click.UsageError("give the feedback as one quoted text, or --accept or --option")
    return deliver(
        runner,
        remote,
        "answer",
        lambda client: client.feedback(job_id, said[0], option=option, request_id=request_id, wait=False),
    )


def deliver(runner: Runner, remote: Client | None, what: str, send: Callable[[JobApi], Job]) -> Exit:
    """Store what a job waits for, and go on with the job if no server will."""
    if remote:
        _print(document(send(remote)), as_json=runner.as_json)
        return Exit.DONE
    job = send(local_client(runner.store))
    served = _has_server(runner.store)
    if job.phase == "queued" and runner.registry and not served:
        # The job may be a script's, which no registry has.
        with suppress(UnknownId):
            return runner.go_on(job.action_id, lambda runtime: runtime.recover(job.action_id))
    _print(document(job), as_json=runner.as_json)
    if job.phase == "queued" and not served:
        ways = "start a server, run the job's script again, or run `crewledger resume` with --registry"
        say(f"The {what} is stored. To go on, {ways}.", err=True)
    return Exit.DONE


def _print(job: Document, *, as_json: bool) -> None:
    if as_json:
        print_json(job)
    else:
        job_text.print_job(job)
        job_text.print_next_steps(job)


def _has_server(store: Store) -> bool:
    from crewledger.server.service import sole_server

    try:
        with sole_server(store.directory):
            return False
    except Conflict:
        return True
