"""`crewledger sweep`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from crewledger.flows import demo, seams
from crewledger.flows.registry.entries import Registry
from crewledger.server.cli import registries
from crewledger.server.cli.display import Exit, print_json, print_table, reserve_stdout, say
from crewledger.server.cli.inputs import FREE_FLAGS, input_options
from crewledger.server.cli.options import json_option

if TYPE_CHECKING:
    from crewledger.flows.testing import Outcome


@click.command(context_settings=FREE_FLAGS)
@input_options
@registries.registry_options
@click.option("--point", "--points", "points", multiple=True, metavar="POINT", help="Only these, such as after-effect.")
@click.option("--review", "go_on", is_flag=True, help="After a stop, resolve effects as they really went, and resume.")
@click.option("--ignore", multiple=True, metavar="NAME", help="An effect that may repeat; * stands for any text.")
@click.option(
    "--copy",
    multiple=True,
    type=click.Path(exists=True, resolve_path=True, path_type=Path),
    help="A file or folder that the job needs in its working directory, which starts empty.",
)
@click.option("--workers", type=click.IntRange(1, 256), help="Runs at a time.  [default: one to a core, up to 8]")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=120.0, help="Seconds for each process.")
@click.option("--state-dir", hidden=True, expose_value=False)
@json_option
def sweep(
    crew_id: str | None,
    inputs: dict[str, Any],
    registry: str | None,
    points: Sequence[str],
    go_on: bool,
    as_json: bool,
    **options: Any,
) -> Exit:
    """Kill a job at every durable boundary, recover it, and compare it with a clean run.

    The job's models and tools really run, once for each point: give it a scripted model and fakes.
    Exits 1 if any point is wrong.
    """
    from rich.console import Console
    from rich.progress import Progress

    from crewledger.flows import testing

    if as_json:
        reserve_stdout()
    seams.keep_crewai_offline()
    reference = registries.for_new_job(registry, crew_id)
    loaded = Registry.load(reference)
    crew_id = crew_id or registries.default_crew(reference, list(loaded.entries))
    # The registry is read again in each process, so that what it holds need not be sent there.
    target = replace(loaded.entry(crew_id), target=partial(_build, reference, crew_id))
    if reference == registries.DEMO_REGISTRY:
        inputs = inputs or demo.SAMPLE_INPUTS[crew_id]
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Sweeping", total=None)
        report = testing.sweep(
            target,
            inputs,
            points=points or "*",
            on_stop=testing.review if go_on else None,
            check=False,
            progress=lambda _, total: bar.update(task, total=total, advance=1),
            **options,
        )
    if as_json:
        counts = {"recovered": report.recovered, "stopped_for_review": report.stopped, "wrong": report.wrong}
        document = {"ok": report.ok, "seconds": report.seconds, **{name: len(of) for name, of in counts.items()}}
        print_json(document | {"points": [_described(outcome) for outcome in report]})
    else:
        print_table(("KILLED AT", "VERDICT"), ((outcome.point, outcome.verdict) for outcome in report))
        say(f"\n{report}")
    return Exit.DONE if report.ok else Exit.FAILED


def _build(reference: str, crew_id: str) -> Any:
    target = Registry.load(reference).entry(crew_id).target
    return target() if callable(target) else target


def _described(outcome: Outcome) -> dict[str, Any]:
    return {name: getattr(outcome, name) for name in ("point", "verdict", "reason", "effects")}
