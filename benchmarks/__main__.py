"""Install the peers, run the chosen rows, and print the tables."""

from __future__ import annotations

import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import click

from benchmarks import PEERS, ROOT
from benchmarks.bench import Bench, Row
from benchmarks.report import Figure, machine, tables
from crewledger.flows.seams import keep_crewai_offline

ROWS: dict[str, Row] = {
    row.__name__.replace("_", "-"): row
    for file in sorted(Path(__file__).parent.glob("rows_*.py"))
    for row in import_module(f"benchmarks.{file.stem}").ROWS
}


@click.command(epilog="\b\nRows:\n" + "\n".join(f"  {name:14}{row.__doc__}" for name, row in ROWS.items()))
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)), metavar="[ROW]...")
@click.option("--quick", is_flag=True, help="A tenth of the work: to check that all runs, not to quote.")
@click.option("--no-peers", is_flag=True, help="Run crewledger alone, and install nothing.")
@click.option(
    "--dir",
    "parent",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    default=ROOT,
    help="Where the databases are made. It must be on a real disk.  [default: the checkout]",
)
def main(rows: tuple[str, ...], quick: bool, no_peers: bool, parent: str) -> None:
    """Run the ROWs, or all, beside their peers. Tables go to standard output, progress to standard error."""
    keep_crewai_offline()
    # So that the servers are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A thousand clients need more descriptors than most shells allow.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10_000)) if hard > 0 else 10_000, hard))
    os.environ |= {"LANGSMITH_TRACING": "false", "PYTHONPATH": str(ROOT)}
    if not no_peers:
        _install_peers()
    figures: list[tuple[str, Figure]] = []
    failed = []
    with tempfile.TemporaryDirectory(prefix=".benchmark-", dir=parent) as folder:
        bench = Bench(Path(folder), quick=quick, peers=not no_peers)
        heading = machine(Path(folder))
        for name in rows or ROWS:
            began = time.monotonic()
            try:
                for figure in list(ROWS[name](bench)):
                    figures.append((name, figure))
                    values = {contestant: round(value, 2) for contestant, value in figure.values.items()}
                    click.echo(f"  {figure.work} ({figure.unit}): {values}", err=True)
            except Exception as error:
                failed.append(name)
                click.echo(f"{name} FAILED: {error!r}", err=True)
            click.echo(f"{name}: {time.monotonic() - began:.0f} s", err=True)
            bench.clear()
    click.echo(f"{heading}{' Quick mode: not for quoting.' if quick else ''}\n\n{tables(figures)}")
    if failed:
        raise click.ClickException(f"these rows failed and have no figures: {', '.join(failed)}")


def _install_peers() -> None:
    wanted, installed = Path(__file__).with_name("requirements.txt"), PEERS / "requirements.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        shutil.rmtree(PEERS, ignore_errors=True)
        # CrewAI depends on uv, so it is there whichever tool made the environment.
        install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--compile-bytecode"]
        subprocess.run([*install, "--target", PEERS, "--requirements", wanted], check=True)
        shutil.copy(wanted, installed)


if __name__ == "__main__":
    main()
