"""`crewledger check`."""

from __future__ import annotations

import click

from crewledger.flows import seams
from crewledger.flows.registry.entries import Registry
from crewledger.flows.runner.preload import load_for_command
from crewledger.server.cli import registries
from crewledger.server.cli.display import Exit, print_json, print_table, reserve_stdout, say
from crewledger.server.cli.options import json_option, store_options
from crewledger.server.cli.running import silence_crewai
from crewledger.server.cli.store import Store


@click.command()
@registries.registry_options
@store_options
@json_option
def check(store: Store, registry: str | None, as_json: bool) -> Exit:
    """Replay every open job against this code, and list those that a deploy would stop.

    No model is called, no effect or contact is made, and no job is changed. Exits 1 if any job would stop, and
    otherwise 4 if any could not be checked.
    """
    from crewledger.flows.runner import check as checking

    if as_json:
        reserve_stdout()
    seams.keep_crewai_offline()
    load_for_command()
    silence_crewai()
    report = checking.check(store.open(), Registry.load(registries.registry_to_serve(registry, demo=False)))
    stopping = sum(job.verdict == "would stop" for job in report.jobs)
    unchecked = sum(job.verdict == "not checked" for job in report.jobs)
    if as_json:
        print_json(report.model_dump())
    else:
        listed = (job for job in report.jobs if job.cause)
        print_table(
            ("JOB", "CREW", "VERSION", "VERDICT", "CAUSE"),
            ((job.action_id, job.crew_id, job.version, job.verdict, job.cause) for job in listed),
        )
        print_table(
            ("CREW", "WORK", "JOBS", "THEY HAVE", "TO MEND IT"),
            ((each.crew_id, each.work, each.jobs, each.problem, each.remedy) for each in report.advice),
        )
        rest = f", and {unchecked} could not be checked" if unchecked else ""
        say(f"{stopping} of {len(report.jobs)} open jobs would stop{rest}.")
    return Exit.FAILED if stopping else Exit.UNCHECKED if unchecked else Exit.DONE
