"""`crewledger feedback`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import click

from crewledger.flows.model.errors import Conflict
from crewledger.flows.model.principal import local_principal
from crewledger.flows.service.job_service import JobService
from crewledger.server.cli import job_text
from crewledger.server.cli.display import Exit, print_json, say
from crewledger.server.cli.job_ids import job_argument
from crewledger.server.cli.options import server_address_options
from crewledger.server.cli.running import Runner, runner_options
from crewledger.server.cli.store import Store

if TYPE_CHECKING:
    from crewledger.server.cli.remote_client import RemoteClient


@click.command()
@job_argument
@click.argument("words", metavar="[REQUEST_ID] [TEXT]", nargs=-1)
@click.option("--request-id", help="Which question this answers. Needed only when the job has several.")
@click.option("--feedback", "--text", "--message", "-m", "text", help="The feedback, as an option.")
@click.option("--accept", is_flag=True, help="Send empty feedback, which accepts a task's answer.")
@runner_options
@server_address_options
def feedback(
    runner: Runner,
    remote: RemoteClient | None,
    job_id: str,
    words: tuple[str, ...],
    request_id: str | None,
    text: str | None,
    accept: bool,
) -> Exit:
    """Answer a job that waits for feedback.

    A server on the same store goes on with the job. Without one, this command does, if it has the registry.

    \b
    crewledger feedback post-1 "Shorter, and name the source."
    crewledger feedback post-1 --accept
    """
    said = [*words, *([] if text is None else [text]), *([""] if accept else [])]
    if request_id is None and len(said) == 2 and said[0].strip().startswith("fb_"):
        request_id = said.pop(0)
    # A request id alone must not be taken for the answer.
    if len(said) != 1 or re.fullmatch(r"(fb|appr)_[0-9a-f]{32}", said[0].strip()):
        raise click.UsageError("give the feedback as one quoted text, or --accept")
    if remote:
        _print(remote.feedback(job_id, request_id, said[0]), as_json=runner.as_json)
        return Exit.DONE
    service, who = JobService(runner.store.open()), local_principal()
    job = service.answer(who, service.find(who, job_id, to_continue=True).action_id, said[0], request_id)
    served = _has_server(runner.store)
    if job.phase == "queued" and runner.registry and not served:
        return runner.go_on(job_id, lambda runtime: runtime.recover(job_id))
    _print(job.view().model_dump(mode="json"), as_json=runner.as_json)
    if job.phase == "queued" and not served:
        say("The answer is stored. Start a server, or run `crewledger resume` with --registry, to go on.", err=True)
    return Exit.DONE


def _print(job: job_text.Document, *, as_json: bool) -> None:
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
