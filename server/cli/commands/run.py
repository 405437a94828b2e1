"""`crewledger start`, `resume` and `fork`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from crewledger.server.cli.bulk import Chosen, choosing_options, print_report
from crewledger.server.cli.display import Exit, brief, document, print_json, print_table
from crewledger.server.cli.inputs import FREE_FLAGS, input_options
from crewledger.server.cli.job_ids import job_argument
from crewledger.server.cli.options import server_address_options
from crewledger.server.cli.running import Runner, runner_options
from crewledger.server.cli.start_flags import start_options

if TYPE_CHECKING:
    from crewledger.flows import Client, Job
    from crewledger.flows.api.job_api import JobApi


@click.command(context_settings=FREE_FLAGS)
@input_options
@start_options(short_names=False)
@runner_options
def start(runner: Runner, crew_id: str | None, inputs: dict[str, Any], **options: Any) -> Exit:
    """Run a crew or a Flow until it ends or waits for a person.

    \b
    crewledger start publish --topic "Durable agents" --operation-id post-1
    crewledger start onboard --registry app:registry --inputs inputs.json
    """
    return runner.start(crew_id, inputs, **options)


@click.command()
@choosing_options
@click.option("--accept-changes", is_flag=True, help="Go on with code that differs from the journal.")
@runner_options
@server_address_options
def resume(runner: Runner, remote: Client | None, chosen: Chosen, accept_changes: bool) -> Exit:
    """Go on with an interrupted or failed job. JOB_ID is its action id or state id.

    With several ids or a filter, any job that a person must look at first is refused.

    \b
    crewledger resume --failure-class transient --ended-since 2h
    """
    if (job_id := chosen.only) is None:
        if accept_changes or runner.crash_at:
            raise click.UsageError("--accept-changes and --crash-at are for one job at a time")
        report = chosen.apply("resume", remote.resume_many) if remote else runner.resume_many(chosen)
        return print_report(report, "resumed", as_json=runner.as_json)
    if remote:
        return runner.elsewhere(remote, lambda: remote.resume(job_id, accept_changes=accept_changes))
    return runner.go_on(job_id, lambda runtime: runtime.resume(job_id, accept_changes=accept_changes))


@click.command()
@job_argument
@click.option("--from-step", "--from", help="Do this step or task, and all that follows it, anew.")
@click.option("--from-row", type=int, help="The same for a row of the timeline, by the id that `inspect` shows.")
@click.option("--preview", is_flag=True, help="Only list the effects that would happen again.")
@click.option("--action-id", help="Names the new job.")
@runner_options
@server_address_options
def fork(runner: Runner, remote: Client | None, job_id: str, preview: bool, **options: Any) -> Exit:
    """Run a new job that keeps the work and the receipts of JOB_ID."""
    if preview:
        return _preview(runner, remote, job_id, options["from_step"], options["from_row"])
    if remote:
        return runner.elsewhere(remote, lambda: remote.fork(job_id, **options))
    return runner.go_on(job_id, lambda runtime: runtime.fork(job_id, **options))


@click.command()
@job_argument
@runner_options
@server_address_options
def undo(runner: Runner, remote: Client | None, job_id: str) -> Exit:
    """Give up a failed job and undo its effects, or finish undoing a job. Exits with 1 if an effect is left."""
    ended: list[Job] = []

    def act(client: JobApi) -> Job:
        ended.append(client.undo(job_id))
        return ended[0]

    code = runner.elsewhere(remote, lambda: act(remote)) if remote else runner.go_on(job_id, act)
    if not (ended and ended[0].compensation):
        return code
    return Exit.DONE if ended[0].compensation.status == "done" else Exit.FAILED


def _preview(runner: Runner, remote: Client | None, job_id: str, from_step: str | None, from_row: int | None) -> Exit:
    from crewledger.flows import Runtime

    with remote or Runtime({}, runner.store.open(wanted=job_id)) as client:
        repeats = [document(each) for each in client.preview_fork(job_id, from_step=from_step, from_row=from_row)]
    if runner.as_json:
        print_json({"repeats": repeats})
    else:
        rows = (
            (r["row"], f"{r['kind']} {r['name']}", r["contact"] or "", brief(r["arguments"]), "undone" * r["undone"])
            for r in repeats
        )
        print_table(
            ("ROW", "WOULD HAPPEN AGAIN", "CONTACT", "ARGUMENTS", ""), rows, empty="Nothing would happen again."
        )
    return Exit.DONE
