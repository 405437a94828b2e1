"""The form of `resume` and `cancel` that takes several ids, or a filter."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from crewledger.server.cli.display import Exit, document, print_json, print_table, say
from crewledger.server.cli.filters import JOB_FILTERS, job_filter_options
from crewledger.server.cli.job_ids import job_arguments
from crewledger.server.cli.options import Callback

if TYPE_CHECKING:
    from crewledger.flows.service.commands.bulk import BulkReport


@dataclass(frozen=True)
class Chosen:
    job_ids: tuple[str, ...]
    filters: dict[str, Any]
    dry_run: bool
    yes: bool

    @property
    def only(self) -> str | None:
        """The id of the job, if the command is the plain one on a single job."""
        return self.job_ids[0] if len(self.job_ids) == 1 and not (self.filters or self.dry_run) else None

    def apply(self, verb: str, act: Callable[..., BulkReport]) -> BulkReport:
        """Ask before acting on a filter, and then act on just the jobs that the question counted."""
        job_ids = self.job_ids or None
        if self.dry_run or self.yes or not self.filters:
            return act(job_ids, dry_run=self.dry_run, **self.filters)
        found = act(job_ids, dry_run=True, **self.filters)
        if found.done and not sys.stdin.isatty():
            raise click.UsageError(f"this would {verb} {len(found.done)} jobs; add --yes, or see them with --dry-run")
        if found.done:
            click.confirm(f"{verb.capitalize()} {len(found.done)} jobs?", abort=True, err=True)
        report = act([job.action_id for job in found.done])
        report.refused += found.refused
        return report


def choosing_options(command: Callback) -> Callback:
    """Gives the command `chosen`."""

    @job_arguments
    @job_filter_options
    @click.option("--dry-run", is_flag=True, help="List the jobs that this would act on, and change nothing.")
    @click.option("--yes", "-y", is_flag=True, help="Do not ask before acting on a filter.")
    @functools.wraps(command)
    def with_chosen(*, job_ids: tuple[str, ...], dry_run: bool, yes: bool, **others: Any) -> Any:
        filters = {name: value for name in JOB_FILTERS if (value := others.pop(name)) not in (None, ())}
        if not (job_ids or filters):
            raise click.UsageError("give a JOB_ID, or a filter such as --failure-class transient --ended-since 2h")
        return command(chosen=Chosen(job_ids, filters, dry_run, yes), **others)

    return with_chosen


def print_report(report: BulkReport, past: str, *, as_json: bool) -> Exit:
    """The exit code says whether any job was refused."""
    if as_json:
        print_json(document(report))
    else:
        did = f"would be {past}" if report.dry_run else past
        rows = [(job.action_id, did, f"{job.status} ({job.phase})") for job in report.done]
        rows += [(each.action_id, "refused", each.reason) for each in report.refused]
        print_table(("JOB", "RESULT", "DETAIL"), rows, empty="No job matches.")
        if rows:
            say(f"{len(report.done)} {did}, {len(report.refused)} refused.", err=True)
    return Exit.REFUSED if report.refused else Exit.DONE
