"""The flags that `start` and `submit` share. A command gets them as the keyword arguments of those methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from crewledger.server.cli.options import Callback, combined


def _tags(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    tags = dict(pair.split("=", 1) for pair in pairs if "=" in pair)
    if len(tags) < len(pairs):
        raise click.BadParameter("write NAME=VALUE, and give each name once")
    return tags


def start_options(*, short_names: bool) -> Callable[[Callback], Callback]:
    """Any other flag is an input, and `tag` or `priority` is a likely name for one. Hence `--job-tag`."""

    def option(name: str, parameter: str, **settings: Any) -> Callable[[Callback], Callback]:
        return click.option(*([f"--{name}"] if short_names else []), f"--job-{name}", parameter, **settings)

    return combined(
        click.option("--action-id", help="Names the job. The same id and inputs give the same job again."),
        click.option("--timeout-ms", type=click.IntRange(min=1), help="Stop the job after this long."),
        option("start-at", "start_at", metavar="TIME", help="Not before this time, such as 2030-01-31T09:00Z."),
        option("priority", "priority", type=int, help="Higher goes first."),
        option("concurrency-key", "concurrency_key", metavar="KEY", help="Jobs with one key share a limit."),
        option("tag", "tags", multiple=True, metavar="NAME=VALUE", callback=_tags, help="To find the job by."),
        option("session-id", "session_id", metavar="ID", help="The chat session that the job is a turn of."),
        option("callback-url", "callback_url", metavar="URL", help="Where the job's webhooks go."),
    )
