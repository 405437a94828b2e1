"""The JOB_ID argument, which the shell completes from the state directory."""

from __future__ import annotations

import re
from contextlib import suppress

import click

from crewledger.server.cli.store import Store
from crewledger.server.settings import DEFAULT_STATE_DIR
from crewledger.server.settings.startup import state_directory

_NEWEST = 200


def _job_ids(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    from crewledger.flows.model.errors import Refusal
    from crewledger.receipts import StoreError

    with suppress(Refusal, StoreError, click.ClickException), context:
        directory = state_directory(context.params.get("state_dir"), context.params.get("state_file"))
        jobs = (
            [] if context.params.get("url") else Store(directory or DEFAULT_STATE_DIR).open().states.page(limit=_NEWEST)
        )
        # Callers choose action ids, and bash puts a completion on the command line unquoted.
        plain = (job.action_id for job in jobs if re.fullmatch(r"\w[\w.@-]*", job.action_id))
        return [action_id for action_id in plain if action_id.startswith(typed)]
    return []


job_argument = click.argument("job_id", shell_complete=_job_ids)
job_arguments = click.argument("job_ids", metavar="[JOB_ID]...", nargs=-1, shell_complete=_job_ids)
