"""The flags that choose jobs or receipts. A command gets them as the keyword arguments of `list` and `receipts`."""

from __future__ import annotations

from typing import get_args

import click

from crewledger.flows.model.failure_classes import FailureClass
from crewledger.flows.model.phases import Phase, Status
from crewledger.server.cli.options import Word, combined

_WHEN = "a time with its zone, a date in UTC, or an age such as 15m, 2h or 7d"

filter_options = combined(
    click.option("--crew", "--crew-id", "crew_id", help="Only those of this crew or Flow."),
    click.option("--tag", "tags", multiple=True, metavar="NAME=VALUE", help="Only those with this tag."),
    click.option("--since", metavar="WHEN", help=f"Only those made since then: {_WHEN}."),
    click.option("--until", metavar="WHEN", help="Only those made before then."),
    click.option("--search", metavar="TEXT", help="Only those with this in an id, a tag, an input or a payload."),
)

#: The names of the keyword arguments that `job_filter_options` gives.
JOB_FILTERS = (
    "crew_id",
    "tags",
    "since",
    "until",
    "search",
    "ended_since",
    "status",
    "phase",
    "failure_class",
    "version",
    "parent",
    "session_id",
)
job_filter_options = combined(
    click.option("--status", type=Word(get_args(Status)), help="Only jobs with this status."),
    click.option("--phase", type=Word(get_args(Phase)), help="Only jobs in this phase."),
    click.option("--failure-class", type=Word(get_args(FailureClass)), help="Only jobs that failed in this way."),
    click.option("--version", help="Only jobs that run on this version of their registry entry."),
    click.option("--parent", metavar="JOB", help="Only the children of the job with this action id."),
    click.option("--session", "--session-id", "session_id", help="Only the turns of this session."),
    filter_options,
    click.option("--ended-since", metavar="WHEN", help="Only jobs that have ended since then."),
)
